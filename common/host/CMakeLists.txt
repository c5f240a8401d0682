anyshard_library(host
  SOURCES limits.cc numa.cc numa_placement.cc
  PRIVATE anyshard_base PkgConfig::hwloc)
