anyshard_library(model
  SOURCES architectures.cc attention_part.cc binding.cc builder.cc delta_net_part.cc
          dummy_weights.cc families.cc feed_forward_part.cc latent_attention_part.cc
          rope.cc slicing.cc
  PUBLIC anyshard_quant
  PRIVATE PkgConfig::xxhash)
