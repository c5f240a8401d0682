add_subdirectory(model)
add_subdirectory(net)
add_subdirectory(process)
add_subdirectory(weights)
