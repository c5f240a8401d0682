anyshard_library(adapter
  SOURCES adapter.cc binding.cc config.cc opened_adapter.cc
  PUBLIC anyshard_quant anyshard_net
  PRIVATE PkgConfig::xxhash)
