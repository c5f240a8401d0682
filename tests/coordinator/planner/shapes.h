// Models and requests for the planner's tests, and an audit of any plan.

#ifndef ANYSHARD_TESTS_COORDINATOR_PLANNER_SHAPES_H_
#define ANYSHARD_TESTS_COORDINATOR_PLANNER_SHAPES_H_

#include <cstdint>
#include <vector>

#include "common/model/model_spec.h"
#include "coordinator/planner/planner.h"

namespace anyshard::planner {

// The sizes of a dense BF16 decoder.
struct Shape {
  int layers = 4;
  int64_t hidden = 64;
  int64_t heads = 4;
  int64_t kv_heads = 2;
  int64_t head_dim = 16;
  int64_t width = 512;
  int64_t vocabulary = 100;
  bool tied = false;
  const char* family = "llama";
};

model::ModelSpec ModelOf(const Shape& shape);

// Equal ranks without a memory limit.
PlanRequest Layout(const std::vector<int>& stage_widths);

// Plans a valid request, and fails the test unless the plan is sound: each
// layer has one stage, each unit one owner, and the totals are right.
Plan AuditedPlan(const model::ModelSpec& model, const PlanRequest& request);

}  // namespace anyshard::planner

#endif  // ANYSHARD_TESTS_COORDINATOR_PLANNER_SHAPES_H_
