anyshard_test(base_test
  SOURCES base_test.cc executor_test.cc
  DEPS anyshard_model)
