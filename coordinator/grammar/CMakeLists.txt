# Included as "coordinator/grammar/helper.pb.h".
set(generated "${CMAKE_CURRENT_BINARY_DIR}/generated")
set(messages "${generated}/coordinator/grammar/helper.pb")
file(MAKE_DIRECTORY "${generated}")
add_custom_command(
  OUTPUT ${messages}.cc ${messages}.h
  COMMAND protobuf::protoc "-I${PROJECT_SOURCE_DIR}" "--cpp_out=${generated}"
          "${CMAKE_CURRENT_SOURCE_DIR}/helper.proto"
  DEPENDS helper.proto)

# What the coordinator itself runs.
anyshard_library(grammar
  SOURCES channel.cc grammar.cc grammar_cache.cc launcher.cc ${messages}.cc
  PUBLIC anyshard_base protobuf::libprotobuf)
target_include_directories(anyshard_grammar SYSTEM PUBLIC "${generated}")

# What its helper processes run.
anyshard_library(grammar_helper
  SOURCES call_rules.cc char_set.cc exclusion.cc helper.cc keywords.cc pattern.cc
          pruning.cc regex_parser.cc reply_rules.cc rules.cc scalars.cc schema.cc
          string_formats.cc tag_rules.cc user_grammar.cc value_rules.cc
  PRIVATE anyshard_chat anyshard_grammar XGrammar::xgrammar)
