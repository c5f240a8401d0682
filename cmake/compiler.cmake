set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

# Most of a file's time goes into the libraries' headers, so a target's sources
# are compiled together. Their private names must therefore differ.
set(CMAKE_UNITY_BUILD ON CACHE BOOL "Compile several sources at a time")
set(CMAKE_UNITY_BUILD_BATCH_SIZE 16)
# GCC then takes each source for a header.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)

# Equal bits on every machine need every rounding to be written in the source,
# so the compiler may not fuse a multiply and an add by itself.
add_compile_options(-ffp-contract=off -Wall -Wextra -Wshadow
                    -Wno-missing-field-initializers)
# Nothing in an object names the checkout, so that checkouts can share a cache.
add_compile_options(-ffile-prefix-map=${PROJECT_SOURCE_DIR}/=)
if(ANYSHARD_WERROR)
  add_compile_options(-Werror)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 reports these falsely inside std::string, std::optional and its own
  # AVX-512 headers.
  add_compile_options(-Wno-restrict -Wno-maybe-uninitialized)
endif()

if(ANYSHARD_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1 -DNDEBUG")
  add_compile_options(-fsanitize=${ANYSHARD_SANITIZE} -fno-sanitize-recover=undefined
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${ANYSHARD_SANITIZE})
endif()

find_program(ANYSHARD_CCACHE ccache)
if(ANYSHARD_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Relative paths let every checkout and build folder share one cache.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" "${ANYSHARD_CCACHE}")
endif()

find_program(ANYSHARD_MOLD mold)
if(ANYSHARD_MOLD)
  add_link_options(-fuse-ld=mold)
endif()
add_link_options(LINKER:--as-needed)
