anyshard_library(profile
  SOURCES step_tracer.cc timeline.cc trace_file.cc traced_backend.cc
          traced_collective.cc
  PUBLIC anyshard_net)
