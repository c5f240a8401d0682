find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# Test code is not worth optimizing: it would double the time of a build.
add_compile_options(-O0)

anyshard_library(test_support
  SOURCES support/temp_dir.cc
  PUBLIC anyshard_base GTest::gmock GTest::gtest)

# anyshard_test(NAME SOURCES file... DEPS target...)
function(anyshard_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;DEPS")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE
    anyshard_test_support GTest::gtest_main ${arg_DEPS})
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST)
endfunction()

# anyshard_cuda_test(NAME [EMULATOR_ONLY] SOURCES file... DEPS target...)
#
# A test of the CUDA back end on the emulator. Where there is a toolkit, the
# target NAME_gpu, which is built only when asked for, is the same for real GPUs.
# Only the emulated one defines ANYSHARD_EMULATED.
function(anyshard_cuda_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "EMULATOR_ONLY" "" "SOURCES;DEPS")
  anyshard_test(${name} DEPS anyshard_cuda_emulated_module anyshard_emulator_host ${arg_DEPS})
  anyshard_emulated_sources(${name} ${arg_SOURCES})
  target_compile_definitions(${name} PRIVATE ANYSHARD_EMULATED)
  if(arg_EMULATOR_ONLY)
    return()
  endif()
  set_property(GLOBAL APPEND PROPERTY ANYSHARD_KERNEL_TESTS ${name})
  if(TARGET anyshard_cuda)
    add_executable(${name}_gpu EXCLUDE_FROM_ALL)
    anyshard_nvcc_sources(${name}_gpu ${arg_SOURCES})
    target_link_libraries(${name}_gpu PRIVATE
      anyshard_cuda_module anyshard_test_support GTest::gtest_main ${arg_DEPS})
    set_target_properties(${name}_gpu PROPERTIES
      EXPORT_COMPILE_COMMANDS OFF LINKER_LANGUAGE CXX UNITY_BUILD OFF)
  endif()
endfunction()

add_subdirectory(common)
add_subdirectory(coordinator)
add_subdirectory(fuzz)
add_subdirectory(kernels)
add_subdirectory(sdk)
add_subdirectory(tools/cuda_emulator)
add_subdirectory(worker)
