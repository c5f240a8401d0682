anyshard_library(openai_api
  SOURCES admin_routes.cc completion.cc foreign_fields.cc json_text.cc openai_reply.cc
          openai_request.cc routes.cc text_offsets.cc
  PUBLIC anyshard_frontend anyshard_http_server
  PRIVATE anyshard_status_page)
