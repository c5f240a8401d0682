anyshard_test(model_test
  SOURCES architectures_test.cc binding_test.cc dummy_weights_test.cc small_model.cc
  DEPS anyshard_model)
