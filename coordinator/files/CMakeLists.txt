anyshard_library(shared_files
  SOURCES shared_files.cc
  PUBLIC anyshard_wire)
