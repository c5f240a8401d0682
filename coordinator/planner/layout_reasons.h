// Says why a layout was chosen. Pure.

#ifndef ANYSHARD_COORDINATOR_PLANNER_LAYOUT_REASONS_H_
#define ANYSHARD_COORDINATOR_PLANNER_LAYOUT_REASONS_H_

#include <map>
#include <string>

#include "anyshard/v1/admin.pb.h"
#include "coordinator/planner/layout_chooser.h"

namespace anyshard::planner {

v1::LayoutStatus ExplainLayout(const LayoutChooser& chooser,
                               const LayoutChoice& choice);

// A sentence for each worker that has no rank.
std::map<int, std::string> ExplainSpares(const LayoutChooser& chooser,
                                         const LayoutChoice& choice);

// Lines for a terminal, with the estimates as a table.
std::string LayoutText(const v1::LayoutStatus& layout);

}  // namespace anyshard::planner

#endif  // ANYSHARD_COORDINATOR_PLANNER_LAYOUT_REASONS_H_
