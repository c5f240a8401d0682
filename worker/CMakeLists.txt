add_subdirectory(files)
add_subdirectory(links)
add_subdirectory(profile)
add_subdirectory(ucx)

anyshard_library(runner
  SOURCES adapters/adapter_loader.cc adapters/bank.cc adapters/factor_reader.cc
          adapters/products.cc adapters/sites.cc
          branches/attention.cc branches/branch.cc branches/delta_net.cc
          branches/latent_attention.cc branches/mixture.cc branches/mlp.cc
          head.cc loader.cc runner.cc sampler.cc trunk.cc weight_slice.cc
          weight_store.cc
  PUBLIC anyshard_wire
  PRIVATE anyshard_adapter anyshard_profile PkgConfig::xxhash)

anyshard_library(headway SOURCES headway.cc PUBLIC anyshard_base)

anyshard_library(worker
  SOURCES connection.cc coordinator_channel.cc cpu_device.cc cuda_loader.cc
          device_thread.cc epoch.cc tenure.cc registration.cc
          restart.cc speed.cc stop_signals.cc worker.cc
  PUBLIC anyshard_base
  PRIVATE anyshard_cpu_backend anyshard_host anyshard_links
          anyshard_headway anyshard_profile anyshard_runner
          anyshard_services anyshard_tls anyshard_ucx anyshard_worker_files
          anyshard_build_id ucx::ucp
          ${CMAKE_DL_LIBS})
