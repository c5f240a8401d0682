#include "common/model/builder.h"

#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace anyshard::model {
namespace {

int64_t TotalSize(const std::vector<Dim>& parts) {
  int64_t size = 0;
  for (const Dim& part : parts) size += part.size();
  return size;
}

}  // namespace

std::string ModelBuilder::At(int layer) const {
  return absl::StrCat(prefix, "layers.", layer, ".");
}

void ModelBuilder::AddNorm(BlockSpec& block, Role role,
                           const std::string& module, int64_t size) const {
  AddVector(block, role, {{module, Whole(size)}}).offset = family.norm_offset;
}

std::vector<std::string> ReadLayerTypes(const ModelBuilder& builder,
                                        const std::string& key,
                                        const std::vector<std::string>& names) {
  std::vector<std::string> types = builder.config.TextList(key);
  if (types.empty() || builder.config.WasRefused("num_hidden_layers"))
    return {};
  const auto known = [&](const std::string& type) {
    return absl::c_linear_search(names, type);
  };
  if (std::ssize(types) == builder.model.layers && absl::c_all_of(types, known))
    return types;
  if (!builder.config.WasRefused(key)) {
    builder.config.Refuse(
        key,
        absl::StrCat("must name ", absl::StrJoin(names, " or "),
                     " for each of the ", builder.model.layers, " layers"));
  }
  return {};
}

std::vector<Segment> Stacked(const std::string& module,
                             const std::vector<Dim>& parts) {
  std::vector<Segment> segments;
  int64_t first = 0;
  for (const Dim& part : parts) {
    segments.push_back({module, part, {TotalSize(parts)}, first});
    first += part.size();
  }
  return segments;
}

std::vector<Segment> Alternating(const std::string& module,
                                 const std::vector<Dim>& parts) {
  const int64_t pitch = TotalSize(parts) / parts.front().units;
  std::vector<Segment> segments;
  int64_t first = 0;
  for (const Dim& part : parts) {
    segments.push_back({module, part, {TotalSize(parts)}, first, pitch});
    first += part.width;
  }
  return segments;
}

WeightSpec& AddMatrix(BlockSpec& block, Role role, std::vector<Segment> modules,
                      Dim columns) {
  WeightSpec& weight = AddVector(block, role, std::move(modules));
  weight.form = Form::kMatrix;
  weight.columns = columns;
  for (Segment& segment : weight.segments) {
    if (!segment.shape.empty()) segment.shape.push_back(columns.size());
  }
  return weight;
}

WeightSpec& AddVector(BlockSpec& block, Role role,
                      std::vector<Segment> modules) {
  for (Segment& module : modules) module.tensor += ".weight";
  return block.weights.emplace_back(
      WeightSpec{.role = role, .segments = std::move(modules)});
}

void AddBias(BlockSpec& block, Role role, std::vector<Segment> modules) {
  for (Segment& module : modules) module.tensor += ".bias";
  block.weights.push_back({.role = role, .segments = std::move(modules)});
}

}  // namespace anyshard::model
