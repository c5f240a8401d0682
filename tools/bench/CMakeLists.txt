find_package(benchmark CONFIG REQUIRED)

# anyshard_benchmark(NAME dep...)
function(anyshard_benchmark name)
  add_executable(${name} ${name}.cc)
  target_link_libraries(${name} PRIVATE ${ANYSHARD_FOLDER} ${ARGN})
endfunction()

anyshard_benchmark(collective_bench anyshard_test_rank_process benchmark::benchmark)
anyshard_benchmark(estimate_layout anyshard_planner)
anyshard_benchmark(kernels_bench anyshard_cpu_backend benchmark::benchmark)
anyshard_benchmark(machine_limits)
anyshard_benchmark(sampler_bench anyshard_cpu_backend anyshard_runner benchmark::benchmark_main)
