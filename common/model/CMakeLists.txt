file(GLOB families CONFIGURE_DEPENDS families/*.cc)
anyshard_library(model
  SOURCES architectures.cc attention_blocks.cc attention_fields.cc binding.cc builder.cc
          cache_groups.cc cache_scales.cc config_fields.cc dummy_weights.cc mlp_blocks.cc rope.cc
          scratch.cc slicing.cc weight_specs.cc ${families}
  PUBLIC anyshard_quant
  PRIVATE PkgConfig::xxhash)
