add_subdirectory(gpu_check)
