anyshard_test(sampler_test
  SOURCES mixed_layers_test.cc sampler_test.cc stage.cc
  DEPS anyshard_cpu_backend anyshard_reference_backend anyshard_runner)
