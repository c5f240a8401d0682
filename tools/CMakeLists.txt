add_subdirectory(bench)
add_subdirectory(cuda_emulator)
