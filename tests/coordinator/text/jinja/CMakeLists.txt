anyshard_test(jinja_test SOURCES template_test.cc DEPS anyshard_jinja)

add_executable(jinja_driver jinja_driver.cc)
target_link_libraries(jinja_driver PRIVATE anyshard_jinja)
