// The config of the compressed-tensors library. What it says about activations
// and the KV cache is not read, since they are never quantized its way.

#include <optional>
#include <string>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/quant/scheme_fields.h"

namespace anyshard::quant {
namespace {

constexpr absl::string_view kPacked = "pack-quantized";
constexpr absl::string_view kMixed = "mixed-precision";

// The weights of one group, before its format says how they are stored.
struct Weights {
  int64_t bits = 8;
  bool is_float = false;
  Coding coding;  // But for its packing and format.
};

struct Preset {
  absl::string_view name;
  Weights weights;
};

constexpr Preset kPresets[] = {
    {"W4A16", {4, false, {.group = 128}}},
    {"W4A16_ASYM", {4, false, {.group = 128, .zeros = true}}},
    {"W4A8", {4, false, {.group = 128}}},
    {"W8A16", {8, false, {.group = 128}}},
    {"W8A8", {8, false}},
    {"INT8", {8, false}},
    {"FP8", {8, true, {.group_rows = 0}}},
    {"FP8_DYNAMIC", {8, true}},
    {"FP8_BLOCK", {8, true, {.group = 128, .group_rows = 128}}}};

Selector ReadSelector(const ConfigReader& config, const std::string& key) {
  Selector selector;
  for (const std::string& entry : config.TextList(key)) {
    if (absl::string_view pattern = entry;
        absl::ConsumePrefix(&pattern, "re:")) {
      AddPattern(config, key, pattern, selector);
    } else if (entry == "Linear") {
      selector.kinds.insert({Module::Kind::kLinear, Module::Kind::kHead});
    } else if (entry == "Embedding") {
      selector.kinds.insert(Module::Kind::kEmbedding);
    } else {
      selector.names.insert(entry);
    }
  }
  return selector;
}

std::string ReadFormat(const ConfigReader& config, absl::string_view fallback) {
  std::string format = config.Text("format", fallback);
  if (format == kPacked || format == kMixed || format == "int-quantized" ||
      format == "float-quantized" || format == "naive-quantized") {
    return format;
  }
  config.Refuse(
      "format",
      "only pack-quantized, int-quantized, float-quantized, naive-quantized "
      "and mixed-precision are implemented");
  return std::string(kMixed);
}

bool ReadIsShuffled(const ConfigReader& config) {
  if (!config.IsText("actorder")) return config.Flag("actorder", false);
  const std::string order = absl::AsciiStrToLower(config.Text("actorder", ""));
  if (order == "group" || order == "dynamic") return true;
  if (order != "weight" && order != "static")
    config.Refuse("actorder", "must be group, dynamic, weight or static");
  return false;
}

Weights ReadWeights(const ConfigReader& config) {
  const std::string type = absl::AsciiStrToLower(config.Text("type", "int"));
  if (type != "int" && type != "float")
    config.Refuse("type", "must be int or float");
  Weights weights = {.bits = config.Integer("num_bits", 1, 32, 8),
                     .is_float = type == "float"};
  if (weights.bits != 8 && (weights.bits != 4 || weights.is_float))
    config.Refuse(
        "num_bits",
        "only 8-bit floats and 4- and 8-bit integers are implemented");
  if (config.IsText("dynamic") || config.Flag("dynamic", false))
    config.Refuse("dynamic", "weights must have stored scales");

  Coding& coding = weights.coding;
  coding.zeros = !config.Flag("symmetric", true);
  if (coding.zeros && weights.is_float)
    config.Refuse("symmetric", "floats have no zero point");
  coding.shuffled = ReadIsShuffled(config);
  const std::string strategy = absl::AsciiStrToLower(
      config.Text("strategy", config.Has("group_size") ? "group" : "tensor"));
  if (strategy == "group") {
    if (!config.Has("group_size"))
      config.Refuse("group_size", "the group strategy needs it");
    coding.group = ReadGroupSize(config, "group_size", 0);
  } else if (strategy == "block") {
    ReadBlockSize(config, "block_structure", coding);
  } else if (strategy == "tensor") {
    coding.group_rows = 0;
  } else if (strategy != "channel") {
    config.Refuse("strategy",
                  "only tensor, channel, group and block are implemented");
  }
  return weights;
}

// Where the format is not given for a group, adds each that it may have.
void AddRules(const Selector& targets, const Weights& weights,
              absl::string_view format, Scheme& scheme) {
  Coding coding = weights.coding;
  if (!weights.is_float && (format == kPacked || format == kMixed)) {
    coding.packing = Packing::kWords;
    coding.format =
        weights.bits == 4 ? WeightFormat::kCoded4 : WeightFormat::kCoded8;
    scheme.rules.push_back({targets, coding});
    if (format == kPacked) return;
  }
  coding.packing = Packing::kBytes;
  coding.format = weights.is_float ? WeightFormat::kFp8 : WeightFormat::kCoded8;
  scheme.rules.push_back({targets, coding});
}

std::optional<ConfigReader> WeightsOf(const ConfigReader& groups,
                                      const std::string& name) {
  const std::optional<ConfigReader> group = groups.Object(name);
  return group ? group->Object("weights") : std::nullopt;
}

void ReadGroup(const ConfigReader& groups, const std::string& name,
               absl::string_view format, Scheme& scheme) {
  if (groups.IsList(name)) {
    for (const Preset& preset : kPresets) {
      if (preset.name == absl::AsciiStrToUpper(name))
        return AddRules(ReadSelector(groups, name), preset.weights, format,
                        scheme);
    }
    return groups.Refuse(name, "no preset of that name is implemented");
  }
  const std::optional<ConfigReader> group = groups.Object(name);
  const std::optional<ConfigReader> weights = WeightsOf(groups, name);
  if (!group || !weights) return;
  AddRules(ReadSelector(*group, "targets"), ReadWeights(*weights),
           ReadFormat(*group, format), scheme);
}

}  // namespace

void ReadCompressedTensors(const ConfigReader& config, Scheme& scheme) {
  if (config.Object("transform_config"))
    config.Refuse("transform_config", "transforms are not implemented");
  if (const std::optional<ConfigReader> sparsity =
          config.Object("sparsity_config");
      sparsity && sparsity->Text("format", "dense") != "dense") {
    sparsity->Refuse("format", "only dense is implemented");
  }
  const std::optional<ConfigReader> groups = config.Object("config_groups");
  if (!groups) return;
  // Without quantized weights, the format is "dense" and says nothing.
  if (absl::c_none_of(groups->Keys(), [&](const std::string& name) {
        return groups->IsList(name) || WeightsOf(*groups, name);
      })) {
    return;
  }
  const std::string format = ReadFormat(config, kMixed);
  for (const std::string& name : groups->Keys())
    ReadGroup(*groups, name, format, scheme);
  scheme.ignored = ReadSelector(config, "ignore");
}

}  // namespace anyshard::quant
