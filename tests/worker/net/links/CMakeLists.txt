anyshard_test(links_test SOURCES links_test.cc DEPS anyshard_links anyshard_ucx)
