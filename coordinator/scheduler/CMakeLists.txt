anyshard_library(scheduler
  SOURCES kv_cache.cc page_pool.cc scheduler.cc snapshot_pool.cc token_masks.cc
  PUBLIC anyshard_messages anyshard_model
  PRIVATE OpenSSL::Crypto)
