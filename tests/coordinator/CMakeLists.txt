anyshard_test(cluster_test
  SOURCES deployment_test.cc machine_shares_test.cc membership_test.cc
  DEPS anyshard_membership anyshard_model)

anyshard_test(scheduler_test
  SOURCES adapter_places_test.cc controller_property_test.cc controller_test.cc
    engine_test.cc fake_cluster.cc fake_workers.cc page_pool_test.cc recovery_test.cc
    scheduler_property_test.cc scheduler_test.cc simulated_cluster.cc
  DEPS anyshard_engine)

anyshard_test(placement_test
  SOURCES placement_test.cc
  DEPS anyshard_cluster anyshard_model)
# Thousands of schedules run through it.
set_source_files_properties(simulated_cluster.cc PROPERTIES COMPILE_OPTIONS -O2)
