add_subdirectory(status_page)

anyshard_library(http_server
  SOURCES browser_guard.cc connection.cc http_server.cc message.cc
          request_parser.cc socket_stream.cc
  PUBLIC anyshard_base
  PRIVATE anyshard_host anyshard_tls Boost::headers OpenSSL::SSL)

anyshard_library(http_api
  SOURCES admin_routes.cc api.cc completion.cc foreign_fields.cc json_text.cc
          openai_reply.cc openai_request.cc request_fields.cc text_offsets.cc
  PUBLIC anyshard_admin anyshard_http_server
  PRIVATE anyshard_status_page)
