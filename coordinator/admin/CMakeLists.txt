anyshard_library(admin
  SOURCES admin.cc confinement.cc folder_history.cc inspection.cc recall.cc
  PUBLIC anyshard_frontend
  PRIVATE anyshard_adapter anyshard_checkpoint)
