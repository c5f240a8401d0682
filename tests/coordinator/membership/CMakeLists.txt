anyshard_test(membership_test
  SOURCES membership_test.cc
  DEPS anyshard_membership)
