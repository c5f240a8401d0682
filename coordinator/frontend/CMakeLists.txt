anyshard_library(frontend
  SOURCES admin.cc choice.cc credentials.cc frontend.cc generation.cc media.cc
          prompt.cc prompt_encoder.cc request_rules.cc resume.cc stop_matcher.cc
  PUBLIC anyshard_chat anyshard_engine anyshard_metrics
  PRIVATE OpenSSL::Crypto)
