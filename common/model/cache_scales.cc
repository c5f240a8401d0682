#include "common/model/cache_scales.h"

#include <cmath>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/status.h"

namespace anyshard::model {
namespace {

enum class CacheTensor { kKeyScale, kValueScale, kOffset };

struct CacheTensorName {
  absl::string_view suffix;
  CacheTensor kind;
};

constexpr CacheTensorName kCacheTensorNames[] = {
    {".k_scale", CacheTensor::kKeyScale},
    {".v_scale", CacheTensor::kValueScale},
    {".kv_scale", CacheTensor::kKeyScale},
    {".k_proj.output_scale", CacheTensor::kKeyScale},
    {".v_proj.output_scale", CacheTensor::kValueScale},
    {".k_zero_point", CacheTensor::kOffset},
    {".v_zero_point", CacheTensor::kOffset},
    {".k_proj.k_bias", CacheTensor::kOffset},
    {".v_proj.v_bias", CacheTensor::kOffset}};

// What writers put between the attention module and the last part of a name.
constexpr absl::string_view kScaleHolders[] = {"", "attn.", "k_proj.",
                                               "v_proj.", "qkv_proj."};

std::optional<CacheTensor> KindOfCacheTensor(const ModelSpec& model,
                                             absl::string_view name) {
  const auto* found =
      absl::c_find_if(kCacheTensorNames, [&](const CacheTensorName& known) {
        return absl::EndsWith(name, known.suffix);
      });
  if (found == std::end(kCacheTensorNames) ||
      absl::c_any_of(model.skipped_prefixes, [&](const std::string& prefix) {
        return absl::StartsWith(name, prefix);
      }))
    return std::nullopt;
  return found->kind;
}

absl::Status RefuseCacheTensor(absl::string_view name, absl::string_view why) {
  return absl::InvalidArgumentError(
      absl::StrCat(name, " ", why,
                   ", so the checkpoint cannot have an FP8 KV cache: leave out "
                   "--kv-cache-dtype"));
}

absl::StatusOr<float> ReadCacheScale(const checkpoint::Checkpoint& checkpoint,
                                     const std::string& name) {
  float scale = 0;
  RETURN_IF_ERROR(checkpoint.Read(name, {0, 1}, {0, 1}, DType::kF32, &scale));
  if (scale > 0 && std::isnormal(scale)) return scale;
  return RefuseCacheTensor(
      name, absl::StrCat("is ", scale, ", which is not positive and finite"));
}

absl::Status CheckOffsetIsZero(const checkpoint::Checkpoint& checkpoint,
                               const std::string& name) {
  const int64_t size = checkpoint.tensors().at(name).bytes;
  std::string bytes(size, 0);
  RETURN_IF_ERROR(
      checkpoint.ReadBytes(name, size, {0, 1}, {0, size}, bytes.data()));
  if (bytes == std::string(size, 0)) return absl::OkStatus();
  return RefuseCacheTensor(name, "is not zero");
}

struct StoredScales {
  std::optional<float> key, value;
};

}  // namespace

absl::Status ReadCacheScales(const checkpoint::Checkpoint& checkpoint,
                             ModelSpec& model) {
  std::map<const BlockSpec*, StoredScales> found;
  std::map<std::string, const BlockSpec*> holders;
  for (const BlockSpec& block : model.blocks) {
    if (block.cache.module.empty()) continue;
    for (const absl::string_view holder : kScaleHolders)
      holders[absl::StrCat(block.cache.module, holder)] = &block;
  }

  for (const auto& [name, stored] : checkpoint.tensors()) {
    const std::optional<CacheTensor> kind = KindOfCacheTensor(model, name);
    if (!kind) continue;
    const auto holder = holders.find(name.substr(0, name.rfind('.') + 1));
    if (holder == holders.end())
      return RefuseCacheTensor(name, "belongs to no layer's keys or values");
    if (absl::c_any_of(stored.shape, [](int64_t size) { return size != 1; }))
      return RefuseCacheTensor(
          name,
          "is not a single number (scales for each head are not supported)");
    if (kind == CacheTensor::kOffset) {
      RETURN_IF_ERROR(CheckOffsetIsZero(checkpoint, name));
      continue;
    }
    ASSIGN_OR_RETURN(const float scale, ReadCacheScale(checkpoint, name));
    StoredScales& scales = found[holder->second];
    std::optional<float>& known =
        kind == CacheTensor::kKeyScale ? scales.key : scales.value;
    if (known.value_or(scale) != scale)
      return RefuseCacheTensor(name, "contradicts another scale of its layer");
    known = scale;
  }

  for (BlockSpec& block : model.blocks) {
    const StoredScales& scales = found[&block];
    block.cache.key_scale = scales.key.value_or(1);
    block.cache.value_scale = scales.value.value_or(block.cache.key_scale);
  }
  return absl::OkStatus();
}

}  // namespace anyshard::model
