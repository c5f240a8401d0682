anyshard_test(planner_test
  SOURCES cost_model_test.cc plan_report_test.cc planner_test.cc shapes.cc
  DEPS anyshard_model anyshard_planner)
