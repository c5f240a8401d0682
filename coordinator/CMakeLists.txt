add_subdirectory(api)
add_subdirectory(engine)
add_subdirectory(frontend)
add_subdirectory(grammar)
add_subdirectory(membership)
add_subdirectory(metrics)
add_subdirectory(planner)
add_subdirectory(scheduler)
add_subdirectory(speculation)
add_subdirectory(text)
add_subdirectory(weights)

anyshard_library(coordinator
  SOURCES coordinator.cc
  PUBLIC anyshard_grpc_server anyshard_openai_api)
