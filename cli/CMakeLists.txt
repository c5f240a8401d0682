add_executable(anyshard
  adapter_flags.cc bench.cc chat.cc devices.cc drain.cc flag_groups.cc flag_rules.cc flags.cc
  foreign_flags.cc generate.cc layout_flags.cc local_cluster.cc local_interface.cc logits.cc
  main.cc plan.cc profile.cc security_flags.cc serve.cc status.cc verify.cc worker.cc
  worker_processes.cc)
target_link_libraries(anyshard PRIVATE
  ${ANYSHARD_FOLDER} anyshard_coordinator anyshard_cpu_backend anyshard_host anyshard_tls anyshard_ucx
  anyshard_profile anyshard_worker anyshard::client CLI11::CLI11)
