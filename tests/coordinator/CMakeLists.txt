anyshard_library(test_fake_workers
  SOURCES fake_workers.cc
  PUBLIC anyshard_scheduler anyshard_test_support)

add_subdirectory(api)
add_subdirectory(engine)
add_subdirectory(frontend)
add_subdirectory(membership)
add_subdirectory(planner)
add_subdirectory(scheduler)
add_subdirectory(speculation)
add_subdirectory(text)
