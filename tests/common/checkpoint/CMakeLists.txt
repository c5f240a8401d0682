anyshard_test(checkpoint_test SOURCES checkpoint_test.cc DEPS anyshard_checkpoint)

# For test_safetensors.py.
add_executable(copy_box copy_box.cc)
target_link_libraries(copy_box PRIVATE anyshard_checkpoint)
