anyshard_library(frontend
  SOURCES admin.cc choice.cc credentials.cc embedding.cc frontend.cc generation.cc
          media.cc prompt.cc prompt_encoder.cc reply_form.cc request_rules.cc resume.cc
          stop_matcher.cc token_rules.cc
  PUBLIC anyshard_chat anyshard_engine anyshard_metrics
  PRIVATE anyshard_grammar OpenSSL::Crypto)
