#include "common/model/dummy_weights.h"

#include <xxhash.h>

#include <cmath>
#include <cstring>
#include <functional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "common/base/random.h"
#include "common/quant/dummy_parts.h"

namespace anyshard::model {
namespace {

// Values are uniform in [center - radius, center + radius).
struct Distribution {
  float center;
  float radius;
};

Distribution DistributionOf(const WeightSpec& weight, bool tied) {
  // Smaller rows would drown in the first layer's output, and every token would
  // choose the same experts. One that is the head too has to give unit logits.
  if (weight.role == Role::kEmbedding && !tied) return {0, std::sqrt(3.0F)};
  switch (weight.role) {
    case Role::kInputBias:
    case Role::kOutputBias:
    case Role::kRouterBias:
    case Role::kDecayBias:
    case Role::kIndexNormBias:
    case Role::kConvolutionBias:
      return {0, 0.1F};
    case Role::kDecayLog:
      return {-2, 2};
    default:
      break;
  }
  if (!weight.columns) return {1 - weight.offset, 0.1F};
  return {0, std::sqrt(3 / static_cast<float>(weight.columns->size()))};
}

class DummyWeights final : public checkpoint::TensorSource {
 public:
  explicit DummyWeights(const ModelSpec& model) {
    const bool tied = model.own_blocks().back().tied_to.has_value();
    // A draft model has weights of its own, under the same names.
    const bool predicts = model.drafter && model.drafter->is_prediction_layer();
    for (const BlockSpec& block :
         predicts ? std::span(model.blocks) : model.own_blocks()) {
      if (const NgramTable* table = block.table()) AddTable(*table);
      for (const WeightSpec& weight : block.weights) {
        if (weight.form == Form::kIndices) AddIndices(weight);
        for (const Segment& segment : weight.segments) {
          tensors_[segment.tensor] = DistributionOf(weight, tied);
          const std::shared_ptr<const quant::StoredLayout>& layout =
              segment.encoding.layout;
          if (layout == nullptr) continue;
          for (const quant::StoredPart* part : layout->Parts())
            parts_[part->tensor] = {layout, part};
        }
      }
    }
  }

  absl::Status Read(absl::string_view name, Range rows, Range columns,
                    DType dtype, void* out) const override {
    const auto found = tensors_.find(name);
    if (found == tensors_.end()) return NotFound(name);
    const auto fill = [&](auto* next, auto convert) {
      const uint64_t seed = XXH3_64bits(name.data(), name.size());
      const Distribution values = found->second;
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const uint64_t row_seed = Mix64(seed + row);
        for (int64_t column = columns.begin; column < columns.end; ++column) {
          const auto draw = static_cast<int32_t>(Mix64(row_seed + column));
          *next++ = convert(values.center + values.radius * 0x1p-31F *
                                                static_cast<float>(draw));
        }
      }
    };
    if (dtype == DType::kBF16) {
      fill(static_cast<uint16_t*>(out),
           [](float value) { return FloatToBf16(value); });
    } else if (dtype == DType::kF16) {
      fill(static_cast<uint16_t*>(out), FloatToF16);
    } else {
      fill(static_cast<float*>(out), [](float value) { return value; });
    }
    return absl::OkStatus();
  }

  absl::Status ReadBytes(absl::string_view name, int64_t row_bytes, Range rows,
                         Range bytes, void* out) const override {
    if (const auto integers = integers_.find(name);
        integers != integers_.end()) {
      const auto& [size, value_at] = integers->second;
      auto* next = static_cast<char*>(out);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        for (int64_t at = bytes.begin; at < bytes.end;
             at += size, next += size) {
          const uint64_t value = value_at((row * row_bytes + at) / size);
          std::memcpy(next, &value, size);
        }
      }
      return absl::OkStatus();
    }
    const auto found = parts_.find(name);
    if (found == parts_.end()) return NotFound(name);
    const auto& [layout, part] = found->second;
    const int64_t size = SizeOf(part->element);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      quant::MakeUpRow(
          *layout, *part, row, {bytes.begin / size, bytes.end / size},
          static_cast<char*>(out) + (row - rows.begin) * bytes.size());
    }
    return absl::OkStatus();
  }

 private:
  struct QuantizedPart {
    std::shared_ptr<const quant::StoredLayout> layout;
    const quant::StoredPart* part = nullptr;
  };

  struct Integers {
    int64_t size = 0;  // In bytes.
    std::function<uint64_t(uint64_t index)> value_at;
  };

  // The values of a row follow each other, and so differ.
  void AddIndices(const WeightSpec& weight) {
    const Segment& segment = weight.segments.front();
    integers_[segment.tensor] = {
        segment.encoding.index_bytes,
        [width = static_cast<uint64_t>(weight.columns->size()),
         bound = static_cast<uint64_t>(weight.bound)](uint64_t i) {
          return (Mix64(i / width) % bound + i % width) % bound;
        }};
  }

  // E4M3 codes are below 2 in size, and all scales are 1.
  void AddTable(const NgramTable& table) {
    for (const NgramTable::Part& part : table.parts) {
      tensors_[part.tensor] = {0, std::sqrt(3.0F)};
      integers_[part.tensor] = {1, [](uint64_t i) { return Mix64(i) & 0xBF; }};
    }
    tensors_[table.scales] = {1, 0};
    integers_[table.scales] = {1, [](uint64_t) { return 127; }};
  }

  static absl::Status NotFound(absl::string_view name) {
    return absl::NotFoundError(absl::StrCat("the model has no tensor ", name));
  }

  absl::flat_hash_map<std::string, Distribution> tensors_;
  absl::flat_hash_map<std::string, QuantizedPart> parts_;
  absl::flat_hash_map<std::string, Integers> integers_;
};

}  // namespace

std::unique_ptr<checkpoint::TensorSource> MakeDummyWeights(
    const ModelSpec& model) {
  return std::make_unique<DummyWeights>(model);
}

}  // namespace anyshard::model
