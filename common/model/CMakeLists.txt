anyshard_library(model_spec
  SOURCES slicing.cc ../quant/weight_format.cc
  PUBLIC anyshard_base)
# The CUDA module links it too.
set_target_properties(anyshard_model_spec PROPERTIES POSITION_INDEPENDENT_CODE ON)

anyshard_library(model
  SOURCES architectures.cc attention_part.cc binding.cc builder.cc delta_net_part.cc
          dummy_weights.cc families.cc feed_forward_part.cc latent_attention_part.cc
          rope.cc
  PUBLIC anyshard_quant anyshard_model_spec
  PRIVATE PkgConfig::xxhash)
