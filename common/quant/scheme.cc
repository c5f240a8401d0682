#include "common/quant/scheme.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/quant/scheme_fields.h"
#include "common/quant/scheme_files.h"

namespace anyshard::quant {
namespace {

struct Method {
  absl::string_view name;
  void (*read)(const ConfigReader&, Scheme&);
  absl::string_view other_names;  // For --quantization.

  std::set<std::string> Names() const {
    return absl::StrSplit(absl::StrCat(name, " ", other_names), ' ',
                          absl::SkipEmpty());
  }
};

constexpr Method kMethods[] = {
    {"auto-round", ReadAutoRound, "inc"},
    {"awq", ReadAwq, "awq_marlin moe_wna16"},
    {"compressed-tensors", ReadCompressedTensors,
     "compressed_tensors w8a8_int8 w8a8_fp8"},
    {"fbgemm_fp8", ReadFbgemmFp8},
    {"fp8", ReadFp8},
    {"gptq", ReadGptq, "gptq_marlin moe_wna16"},
    {"modelopt", ReadModelOpt,
     "modelopt_fp4 modelopt_fp8 modelopt_mixed modelopt_mxfp8"},
    {"mxfp4", ReadMxFp4},
    {"mxfp8", ReadMxFp8},
    {"paroquant", ReadParoQuant},
    {"quark", ReadQuark}};

bool IsModelOpt(const ConfigReader& config) {
  return config.Has("quantization") || config.Has("quant_algo");
}

void ReadMethod(const ConfigReader& config, absl::string_view fallback,
                Scheme& scheme) {
  scheme.method = absl::AsciiStrToLower(
      config.Text("quant_method", IsModelOpt(config) ? "modelopt" : fallback));
  if (scheme.method == "compressed_tensors" || scheme.method == "sparseml")
    scheme.method = "compressed-tensors";
  if (absl::EndsWith(scheme.method, "auto-round")) scheme.method = "auto-round";
  if (absl::StartsWith(scheme.method, "modelopt")) scheme.method = "modelopt";
  std::vector<absl::string_view> known;
  for (const Method& method : kMethods) {
    if (method.name == scheme.method) return method.read(config, scheme);
    known.push_back(method.name);
  }
  config.Refuse("quant_method", absl::StrCat("the supported methods are ",
                                             absl::StrJoin(known, ", ")));
}

// Returns whether `config` has a scheme.
bool ReadEmbedded(const ConfigReader& config, Scheme& scheme) {
  std::vector<ConfigReader> levels = {config};
  if (const std::optional<ConfigReader> text = config.Object("text_config"))
    levels.push_back(*text);
  for (const ConfigReader& level : levels) {
    for (const char* key : {"quantization_config", "compression_config"}) {
      const std::optional<ConfigReader> object = level.Object(key);
      if (!object) continue;
      ReadMethod(*object,
                 object->Has("config_groups") ? "compressed-tensors" : "",
                 scheme);
      if (scheme.method != "fp8") return true;
      for (const ConfigReader& beside : levels) ReadExpertType(beside, scheme);
      return true;
    }
  }
  return false;
}

// The closest that a rule comes to `module`, and the codings of all that do.
std::pair<Selector::Match, std::vector<const Coding*>> ClosestRules(
    const Scheme& scheme, const Module& module) {
  Selector::Match closest = Selector::Match::kNone;
  std::vector<const Coding*> codings;
  for (const Scheme::Rule& rule : scheme.rules) {
    const Selector::Match match = rule.targets.Of(module);
    if (match < closest) codings.clear();
    closest = std::min(closest, match);
    if (match == closest) codings.push_back(&rule.coding);
  }
  return {closest, codings};
}

}  // namespace

Selector& Scheme::TargetsOf(const Coding& coding) {
  for (Rule& rule : rules) {
    if (rule.coding == coding) return rule.targets;
  }
  return rules.emplace_back(Rule{.coding = coding}).targets;
}

const Coding* Scheme::Expected(const Module& module) const {
  const auto [match, codings] = ClosestRules(*this, module);
  const bool quantized = match != Selector::Match::kNone &&
                         ignored.Of(module) == Selector::Match::kNone;
  return quantized ? codings.front() : nullptr;
}

std::vector<const Coding*> Scheme::Candidates(const Module& module) const {
  return ClosestRules(*this, module).second;
}

Element Scheme::UsualScales(const Coding& coding, DType floats) const {
  if (coding.columns_first()) return Element::kF16;
  if (method != "compressed-tensors") return Element::kF32;
  if (floats == DType::kF16) return Element::kF16;
  return floats == DType::kBF16 ? Element::kBF16 : Element::kF32;
}

bool Scheme::IsCalled(absl::string_view name) const {
  return absl::c_any_of(kMethods, [&](const Method& known) {
    return known.name == method && absl::c_linear_search(known.Names(), name);
  });
}

std::vector<std::string> Scheme::AllNames() {
  std::set<std::string> names;
  for (const Method& known : kMethods) names.merge(known.Names());
  return {names.begin(), names.end()};
}

absl::StatusOr<Scheme> ReadScheme(const Json& config,
                                  const Json* quantize_config) {
  std::vector<std::string> problems;
  Scheme scheme;
  absl::string_view file = "config.json";
  if (!ReadEmbedded(ConfigReader(config, problems), scheme) &&
      problems.empty() && quantize_config != nullptr) {
    const ConfigReader separate(*quantize_config, problems);
    file = IsModelOpt(separate) ? kModelOptFile : kGptqFile;
    ReadMethod(separate, "gptq", scheme);
  }
  if (problems.empty()) return scheme;
  return absl::InvalidArgumentError(
      absl::StrCat(file, ": ", absl::StrJoin(problems, "; ")));
}

}  // namespace anyshard::quant
