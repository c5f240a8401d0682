file(GLOB families CONFIGURE_DEPENDS families/*.cc)
anyshard_library(model
  SOURCES architectures.cc binding.cc builder.cc cache_groups.cc config_fields.cc
          dummy_weights.cc rope.cc scratch.cc slicing.cc ${families}
  PUBLIC anyshard_quant
  PRIVATE PkgConfig::xxhash)
