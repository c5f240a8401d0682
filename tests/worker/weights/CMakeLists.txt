anyshard_test(files_test
  SOURCES files_test.cc
  DEPS anyshard_files_service anyshard_worker_files)
anyshard_test(weight_slice_test SOURCES weight_slice_test.cc DEPS anyshard_loader)
