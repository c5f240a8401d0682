anyshard_test(speculation_test
  SOURCES drafters_test.cc tuner_test.cc
  DEPS anyshard_speculation)
