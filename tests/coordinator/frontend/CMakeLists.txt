anyshard_test(frontend_test
  SOURCES choice_test.cc generation_test.cc metrics_test.cc request_rules_test.cc
          stop_matcher_test.cc
  DEPS anyshard_frontend)
