anyshard_library(engine
  SOURCES adapter_slots.cc controller.cc controller_sequences.cc engine.cc
          held_sequences.cc model_switch.cc poison_detector.cc
  PUBLIC anyshard_membership anyshard_scheduler anyshard_weights
  PRIVATE PkgConfig::xxhash)
