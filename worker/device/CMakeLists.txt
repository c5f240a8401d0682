anyshard_library(device
  SOURCES cpu_device.cc cuda_loader.cc speed.cc
  PUBLIC anyshard_net
  PRIVATE anyshard_build_id anyshard_cpu_backend anyshard_ucx ${CMAKE_DL_LIBS})
