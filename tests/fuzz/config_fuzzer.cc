// The input is a config.json. Whatever is accepted must also be plannable.

#include "common/base/status.h"
#include "common/model/architectures.h"
#include "common/model/binding.h"
#include "common/model/slicing.h"
#include "coordinator/planner/planner.h"
#include "nlohmann/json.hpp"
#include "tests/fuzz/fuzzer.h"

bool anyshard::FuzzOne(absl::string_view input) {
  const absl::StatusOr<Json> config = ParseJson(input, "config.json");
  if (!config.ok()) return false;
  absl::StatusOr<model::ModelSpec> model = model::DescribeModel(*config);
  const absl::StatusOr<quant::Scheme> scheme =
      quant::ReadScheme(*config, nullptr);
  if (!model.ok() || !scheme.ok()) return false;
  model::BindTies(*model);
  if (!model::AssumeScheme(*scheme, *model).ok()) return false;
  ANYSHARD_CHECK(model::ParameterCount(*model) > 0);
  for (const model::BlockSpec& block : model->blocks) {
    for (const model::RopeSpec* rope : block.ropes())
      ANYSHARD_CHECK(!rope->frequencies.empty());
    if (const auto* attention =
            std::get_if<model::Attention>(&block.parameters))
      ANYSHARD_CHECK(attention->rope == nullptr ||
                     attention->rope->channels() <= attention->heads.dim);
  }
  ANYSHARD_CHECK(planner::MakePlan(
                     *model, {.stage_widths = {3},
                              .ranks = std::vector<planner::RankResources>(3)})
                     .ok());
  return true;
}

ANYSHARD_FUZZER_ENTRY
