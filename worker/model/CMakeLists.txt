anyshard_library(runner
  SOURCES attention.cc branch.cc delta_net.cc head.cc kimi_delta.cc latent_attention.cc
          layer_stack.cc mixture.cc mlp.cc runner.cc sampler.cc slot_table.cc
  PUBLIC anyshard_loader anyshard_lora
  PRIVATE anyshard_profile PkgConfig::xxhash)
