anyshard_library(engine
  SOURCES adapter_places.cc adapter_registry.cc blame.cc catalog.cc controller.cc
          controller_sequences.cc engine.cc file_watcher.cc held_sequences.cc
          model_switch.cc served_model.cc
  PUBLIC anyshard_membership anyshard_scheduler anyshard_text
  PRIVATE anyshard_hub PkgConfig::xxhash)
