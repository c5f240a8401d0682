anyshard_test(runner_test
  SOURCES mixed_layers_test.cc sampler_test.cc stage.cc thread_collective.cc
          whole_model_test.cc
  DEPS anyshard_cpu_backend anyshard_planner anyshard_reference_backend anyshard_runner
       anyshard_scheduler anyshard_wire)
