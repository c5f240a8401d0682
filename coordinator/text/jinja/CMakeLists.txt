anyshard_library(jinja
  SOURCES builtins.cc evaluator.cc filters.cc from_json.cc json_writer.cc
          lexer.cc methods.cc operators.cc parser.cc predicates.cc print.cc
          strings.cc template.cc value.cc
  PUBLIC anyshard_base
  PRIVATE anyshard_text absl::inlined_vector PkgConfig::utf8proc)
