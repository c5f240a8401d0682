# anyshard_folder(NAME [SEES folder...])
#
# Adds a top-level folder. Its code can include "NAME/..." and the headers of
# the folders it SEES, and nothing else: the source root is on no include path.
# Instead each folder has an include root that holds a single link to it.
function(anyshard_folder name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SEES")
  set(root "${PROJECT_BINARY_DIR}/include/${name}")
  file(MAKE_DIRECTORY "${root}")
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${name}" "${root}/${name}" SYMBOLIC)

  set(ANYSHARD_FOLDER anyshard_folder_${name})
  add_library(${ANYSHARD_FOLDER} INTERFACE)
  target_include_directories(${ANYSHARD_FOLDER} INTERFACE "${root}")
  list(TRANSFORM arg_SEES PREPEND anyshard_folder_)
  target_link_libraries(${ANYSHARD_FOLDER} INTERFACE ${arg_SEES})
  add_subdirectory(${name})
endfunction()

# anyshard_library(NAME SOURCES file... [PUBLIC dep...] [PRIVATE dep...])
#
# Defines the static library anyshard_NAME in the current folder.
function(anyshard_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;PUBLIC;PRIVATE")
  add_library(anyshard_${name} STATIC ${arg_SOURCES})
  # What protoc writes always has the same private names.
  list(FILTER arg_SOURCES INCLUDE REGEX "\\.pb\\.cc$")
  set_source_files_properties(${arg_SOURCES} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_link_libraries(anyshard_${name}
    PUBLIC $<BUILD_INTERFACE:${ANYSHARD_FOLDER}> ${arg_PUBLIC}
    PRIVATE ${arg_PRIVATE})
endfunction()
