anyshard_test(host_test SOURCES limits_test.cc numa_test.cc DEPS anyshard_host)
