add_subdirectory(status_page)

anyshard_library(http_server
  SOURCES browser_guard.cc connection.cc http_server.cc message.cc
          request_parser.cc socket_stream.cc
  PUBLIC anyshard_base
  PRIVATE anyshard_host anyshard_tls Boost::headers OpenSSL::SSL)
