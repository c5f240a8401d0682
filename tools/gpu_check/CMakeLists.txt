# The programs that scripts/gpu-check packs, for the emulator and for GPUs.

set(CMAKE_UNITY_BUILD OFF)  # pack.py goes by the source of each object.

get_property(tests GLOBAL PROPERTY ANYSHARD_KERNEL_TESTS)
file(CONFIGURE OUTPUT kernel_tests.txt CONTENT "${tests}")

add_executable(time_operation_emulated operations.cc time_operation.cc)
target_link_libraries(time_operation_emulated PRIVATE
  anyshard_folder_tools anyshard_cuda_emulated_module anyshard_emulator_host)
add_custom_target(gpu_check_programs_emulated)
add_dependencies(gpu_check_programs_emulated anyshard_emulated time_operation_emulated ${tests})

if(TARGET anyshard_cuda_module)
  add_executable(time_operation_gpu EXCLUDE_FROM_ALL operations.cc time_operation.cc)
  target_link_libraries(time_operation_gpu PRIVATE anyshard_folder_tools anyshard_cuda_module)
  set_target_properties(time_operation_gpu PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  list(TRANSFORM tests APPEND _gpu)
  add_custom_target(gpu_check_programs)
  add_dependencies(gpu_check_programs anyshard time_operation_gpu ${tests})
endif()
