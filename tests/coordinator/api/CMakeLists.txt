anyshard_test(http_server_test SOURCES http_server_test.cc
  DEPS anyshard_http_server anyshard_tls OpenSSL::Crypto)
anyshard_test(response_store_test SOURCES response_store_test.cc DEPS anyshard_openai_api)
