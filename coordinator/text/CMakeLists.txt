anyshard_library(text
  SOURCES added_tokens.cc bpe.cc detokenizer.cc generation_config.cc
          json_field.cc normalizer.cc pre_tokenizer.cc recent_characters.cc
          regex.cc token_decoder.cc tokenizer.cc tokenizer_config.cc
          tokenizer_json.cc tokenizer_parts.cc unicode.cc
  PUBLIC anyshard_base
  PRIVATE absl::function_ref absl::node_hash_map PkgConfig::pcre2
          PkgConfig::utf8proc)
