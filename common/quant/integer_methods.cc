// GPTQ and AWQ, and the methods that store their integers as those do.

#include <optional>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "common/quant/scheme_fields.h"

namespace anyshard::quant {
namespace {

using Kind = Module::Kind;

constexpr int64_t kMaxRounds = 64;

constexpr Coding kGptqCoding = {.packing = Packing::kGptq,
                                .group = 128,
                                .scale_name = "scales",
                                .zeros = true};
constexpr Coding kAwqCoding = {.packing = Packing::kAwq,
                               .group = 128,
                               .scale_name = "scales",
                               .zeros = true};

// Of two spellings of a key, the one that `config` uses.
const char* Spelling(const ConfigReader& config, const char* key,
                     const char* old_key) {
  return !config.Has(key) && config.Has(old_key) ? old_key : key;
}

// Keys that GPTQModel writes for every method.
void RefuseGptqModelExtras(const ConfigReader& config) {
  RequireText(config, "pack_dtype", "int32");
  for (const ConfigReader& object :
       {config, config.Object("meta").value_or(config)}) {
    if (object.Has("rotation") && !object.WasRefused("rotation"))
      object.Refuse("rotation", "Hadamard rotations are not implemented");
  }
  if (config.Object("adapter"))
    config.Refuse("adapter",
                  "adapters within a checkpoint are not implemented");
}

// Adds a rule for each entry of `dynamic`, and then one for all other linears.
void AddRules(const ConfigReader& config, const Coding& usual,
              Coding (*read)(const ConfigReader&, Coding), Scheme& scheme) {
  if (const std::optional<ConfigReader> dynamic = config.Object("dynamic")) {
    for (const std::string& key : dynamic->Keys()) {
      absl::string_view pattern = key;
      if (absl::ConsumePrefix(&pattern, "-:")) {
        AddPattern(config, "dynamic", pattern, scheme.ignored);
        continue;
      }
      absl::ConsumePrefix(&pattern, "+:");
      const std::optional<ConfigReader> changes = dynamic->Object(key);
      scheme.rules.push_back(
          {.coding = changes ? read(*changes, usual) : usual});
      AddPattern(config, "dynamic", pattern, scheme.rules.back().targets);
    }
  }
  scheme.rules.push_back({{.kinds = {Kind::kLinear}}, usual});
  if (config.Flag("lm_head", false))
    scheme.rules.back().targets.kinds.insert(Kind::kHead);
  scheme.ignored.substrings = config.TextList("modules_to_not_convert");
  RefuseGptqModelExtras(config);
}

Coding ReadGptqCoding(const ConfigReader& config, Coding coding) {
  const int64_t bits = config.Integer("bits", 1, 32, coding.bits());
  if (bits != 4 && bits != 8)
    config.Refuse("bits", "only 4 and 8 are implemented");
  coding.format = bits == 8 ? WeightFormat::kCoded8 : WeightFormat::kCoded4;
  coding.group = ReadGroupSize(config, "group_size", coding.group);
  coding.shuffled = config.Flag("desc_act", coding.shuffled) &&
                    !config.Flag("static_groups", false);
  return coding;
}

Coding ReadAwqCoding(const ConfigReader& config, Coding coding) {
  const char* bits = Spelling(config, "bits", "w_bit");
  if (config.Integer(bits, 1, 32, 4) != 4)
    config.Refuse(bits, "only 4 is implemented");
  if (!config.Flag("zero_point", true))
    config.Refuse("zero_point", "only true is implemented");
  const char* group = Spelling(config, "group_size", "q_group_size");
  coding.group = ReadGroupSize(config, group, coding.group);
  if (coding.rounds > 0 && (coding.group == 0 || coding.group > 128))
    config.Refuse(group, "rotations are implemented for groups of up to 128");
  return coding;
}

// auto-round's "auto_round:gptq" is version 1 of GPTQ, and plain "auto_round"
// is version 2. Older releases called the key "backend".
Coding ReadAutoRoundPacking(const ConfigReader& config) {
  const char* key = Spelling(config, "packing_format", "backend");
  const std::string name = config.Text(key, "auto");
  if (name == "auto_round" || name == "auto_round:gptqmodel")
    return kGptqCoding;
  if (absl::EndsWith(name, "awq")) return kAwqCoding;
  if (name != "auto" && !absl::EndsWith(name, "gptq") &&
      !absl::StrContains(name, "gptq:"))
    config.Refuse(key, "only its GPTQ and AWQ forms are implemented");
  Coding coding = kGptqCoding;
  coding.zeros_less_one = true;
  return coding;
}

Coding ReadAutoRoundCoding(const ConfigReader& config, const Coding& usual) {
  RequireText(config, "data_type", "int");
  return usual.packing == Packing::kAwq ? ReadAwqCoding(config, usual)
                                        : ReadGptqCoding(config, usual);
}

}  // namespace

void ReadGptq(const ConfigReader& config, Scheme& scheme) {
  const char* key = Spelling(config, "format", "checkpoint_format");
  const std::string format = absl::AsciiStrToLower(config.Text(key, "gptq"));
  if (format != "gptq" && format != "gptq_v2")
    config.Refuse(key, "only gptq and gptq_v2 are implemented");
  if (config.Flag("is_marlin_format", false))
    config.Refuse("is_marlin_format", "files packed for Marlin cannot be read");
  Coding coding = kGptqCoding;
  coding.zeros_less_one = format == "gptq";
  AddRules(config, ReadGptqCoding(config, coding), ReadGptqCoding, scheme);
  // The tools differ in what they mean by no group size.
  if (!config.Has("group_size")) {
    scheme.rules.push_back(scheme.rules.back());
    scheme.rules.back().coding.group = 0;
  }
}

void ReadAwq(const ConfigReader& config, Scheme& scheme) {
  for (const char* key : {"version", "format", "checkpoint_format"})
    RequireText(config, key, "gemm");
  if (config.Text("backend", "") == "llm-awq")
    config.Refuse("backend", "files packed for llm-awq cannot be read");
  AddRules(config, ReadAwqCoding(config, kAwqCoding), ReadAwqCoding, scheme);
}

void ReadParoQuant(const ConfigReader& config, Scheme& scheme) {
  Coding coding = kAwqCoding;
  coding.rounds = config.Integer("krot", 1, kMaxRounds, 8);
  AddRules(config, ReadAwqCoding(config, coding), ReadAwqCoding, scheme);
}

void ReadAutoRound(const ConfigReader& config, Scheme& scheme) {
  for (const char* key :
       {"rotation_config", "hadamard_config", "spinquant_config"}) {
    if (config.Has(key)) config.Refuse(key, "rotations are not implemented");
  }
  const Coding usual =
      ReadAutoRoundCoding(config, ReadAutoRoundPacking(config));
  if (const std::optional<ConfigReader> extra = config.Object("extra_config")) {
    for (const std::string& path : extra->Keys()) {
      const std::optional<ConfigReader> own = extra->Object(path);
      const bool is_float = own && own->Integer("bits", 1, 32, 4) >= 16;
      AddPath(config, "extra_config", path,
              is_float ? scheme.ignored
                       : scheme.TargetsOf(own ? ReadAutoRoundCoding(*own, usual)
                                              : usual));
    }
  }
  scheme.TargetsOf(usual).kinds = {Kind::kLinear};
  scheme.ignored.substrings = config.TextList("modules_to_not_convert");
}

}  // namespace anyshard::quant
