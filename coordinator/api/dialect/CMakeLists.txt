# What the HTTP APIs share: Chat, Completions, Responses and Messages.
anyshard_library(dialect
  SOURCES block_writer.cc chat_builder.cc completion.cc constraint_fields.cc errors.cc
          foreign_fields.cc generate_fields.cc json_text.cc
  PUBLIC anyshard_frontend anyshard_http_server)
