anyshard_library(base
  SOURCES config_reader.cc dtype.cc executor.cc file.cc json.cc json_field.cc log.cc
          status.cc table.cc text_file.cc units.cc
  PUBLIC absl::status absl::statusor absl::strings absl::str_format absl::time
         absl::flat_hash_map absl::flat_hash_set absl::cleanup
         nlohmann_json::nlohmann_json Threads::Threads)
target_compile_definitions(anyshard_base PUBLIC
  ANYSHARD_VERSION="${PROJECT_VERSION}")
# The CUDA module links it too.
set_target_properties(anyshard_base PROPERTIES POSITION_INDEPENDENT_CODE ON)
