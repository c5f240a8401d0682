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

# Before the folders that use its functions.
add_subdirectory(emulator)

add_subdirectory(bench)
add_subdirectory(chat)
add_subdirectory(checkpoint)
add_subdirectory(coordinator)
add_subdirectory(cuda)
add_subdirectory(files)
add_subdirectory(formats)
add_subdirectory(frontend)
add_subdirectory(fuzz)
add_subdirectory(host)
add_subdirectory(http)
add_subdirectory(hub)
add_subdirectory(jinja)
add_subdirectory(kernels)
add_subdirectory(links)
add_subdirectory(model)
add_subdirectory(planner)
add_subdirectory(sampling)
add_subdirectory(sdk)
add_subdirectory(text)
add_subdirectory(ucx)
add_subdirectory(worker)
