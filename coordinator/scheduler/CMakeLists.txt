anyshard_library(scheduler
  SOURCES kv_cache.cc page_pool.cc scheduler.cc snapshot_pool.cc
  PUBLIC anyshard_messages anyshard_model
  PRIVATE OpenSSL::Crypto)
