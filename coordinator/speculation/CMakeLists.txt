anyshard_library(speculation
  SOURCES drafter.cc lookup.cc relay.cc step_costs.cc tuner.cc
  PUBLIC absl::flat_hash_map anyshard_base)
