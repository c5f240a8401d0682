anyshard_library(membership
  SOURCES candidates.cc diagnosis.cc link_table.cc membership.cc membership_plans.cc
          roster.cc vertex_cover.cc
  PUBLIC anyshard_planner)
