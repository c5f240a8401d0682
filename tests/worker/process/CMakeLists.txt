anyshard_test(stall_detector_test
  SOURCES stall_detector_test.cc step_times_test.cc
  DEPS anyshard_worker)
