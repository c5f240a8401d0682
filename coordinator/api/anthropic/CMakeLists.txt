anyshard_library(anthropic_api
  SOURCES messages_reply.cc messages_request.cc
  PUBLIC anyshard_dialect)
