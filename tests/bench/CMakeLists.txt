add_executable(estimate_layout estimate_layout.cc)
target_link_libraries(estimate_layout PRIVATE anyshard_cluster)

add_executable(machine_limits machine_limits.cc)
target_compile_options(machine_limits PRIVATE -O2)
