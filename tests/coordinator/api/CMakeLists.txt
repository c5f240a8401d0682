anyshard_test(http_server_test SOURCES http_server_test.cc
  DEPS anyshard_http_server anyshard_tls OpenSSL::Crypto)
