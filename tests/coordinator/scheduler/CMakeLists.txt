anyshard_test(scheduler_test
  SOURCES page_pool_test.cc scheduler_property_test.cc scheduler_test.cc
          token_masks_test.cc
  DEPS anyshard_test_fake_workers)
