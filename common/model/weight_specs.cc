#include "common/model/weight_specs.h"

#include <algorithm>
#include <utility>

namespace anyshard::model {
namespace {

int64_t TotalSize(const std::vector<Dim>& parts) {
  int64_t size = 0;
  for (const Dim& part : parts) size += part.size();
  return size;
}

}  // namespace

Segments Stacked(const std::string& module, const std::vector<Dim>& parts) {
  Segments segments;
  int64_t first = 0;
  for (const Dim& part : parts) {
    segments.push_back({module, part, {TotalSize(parts)}, first});
    first += part.size();
  }
  return segments;
}

Segments Alternating(const std::string& module, const std::vector<Dim>& parts,
                     int64_t turns) {
  Segments segments;
  int64_t first = 0;
  for (const Dim& part : parts) {
    segments.push_back({.tensor = module,
                        .rows = part,
                        .shape = {TotalSize(parts)},
                        .first_row = first,
                        .pitch = TotalSize(parts) / turns,
                        .run = std::max<int64_t>(1, part.units / turns)});
    first += part.size() / turns;
  }
  return segments;
}

WeightSpec& AddVector(BlockSpec& block, Role role, Segments modules,
                      const char* suffix) {
  for (Segment& module : modules) module.tensor += suffix;
  return block.weights.emplace_back(
      WeightSpec{.role = role, .segments = std::move(modules)});
}

WeightSpec& AddMatrix(BlockSpec& block, Role role, Segments modules,
                      Dim columns, const char* suffix) {
  WeightSpec& weight = AddVector(block, role, std::move(modules), suffix);
  weight.form = Form::kMatrix;
  weight.columns = columns;
  for (Segment& segment : weight.segments) {
    if (!segment.shape.empty()) segment.shape.push_back(columns.size());
  }
  return weight;
}

void AddNorm(BlockSpec& block, Role role, const Norm& norm,
             const std::string& module, Dim size) {
  block.norm_epsilon = norm.epsilon;
  AddVector(block, role, {{module, size}}).offset = norm.offset;
}

void AddConvolution(BlockSpec& block, const Segments& modules, int64_t taps) {
  WeightSpec& convolution = AddVector(block, Role::kConvolution, modules);
  convolution.columns = Whole(taps);
  for (Segment& segment : convolution.segments)
    segment.shape.insert(segment.shape.end(), {1, taps});
}

}  // namespace anyshard::model
