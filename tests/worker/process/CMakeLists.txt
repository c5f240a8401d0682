anyshard_test(stall_detector_test
  SOURCES stall_detector_test.cc
  DEPS anyshard_worker)
