anyshard_library(quant
  SOURCES coded_reader.cc compressed_tensors.cc dummy_parts.cc input_tables.cc
          layout_finder.cc model_opt.cc name_pattern.cc scheme.cc stored_layout.cc
  PUBLIC anyshard_checkpoint
  PRIVATE PkgConfig::pcre2 PkgConfig::xxhash)
# Its loops are written for the vectorizer, which -O2 hardly runs.
set_source_files_properties(coded_reader.cc PROPERTIES
  COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
