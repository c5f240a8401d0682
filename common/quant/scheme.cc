#include "common/quant/scheme.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/quant/scheme_fields.h"
#include "common/quant/scheme_files.h"

namespace anyshard::quant {
namespace {

using Kind = Module::Kind;

constexpr int64_t kMaxRounds = 64;
constexpr int64_t kMaxGroupSize = 1 << 22;

// Of two spellings of a key, the one that `config` uses.
const char* Spelling(const ConfigReader& config, const char* key,
                     const char* old_key) {
  return !config.Has(key) && config.Has(old_key) ? old_key : key;
}

void RequireText(const ConfigReader& config, const char* key,
                 absl::string_view value) {
  if (!absl::EqualsIgnoreCase(config.Text(key, value), value))
    config.Refuse(key, absl::StrCat("only ", value, " is implemented"));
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

void ReadGptq(const ConfigReader& config, Scheme& scheme) {
  const char* key = Spelling(config, "format", "checkpoint_format");
  const std::string format = absl::AsciiStrToLower(config.Text(key, "gptq"));
  if (format != "gptq" && format != "gptq_v2")
    config.Refuse(key, "only gptq and gptq_v2 are implemented");
  if (config.Flag("is_marlin_format", false))
    config.Refuse("is_marlin_format", "files packed for Marlin cannot be read");
  AddRules(config,
           ReadGptqCoding(config, {.packing = Packing::kGptq,
                                   .group = 128,
                                   .scale_name = "scales",
                                   .zeros = true,
                                   .zeros_less_one = format == "gptq"}),
           ReadGptqCoding, scheme);
  // The tools differ in what they mean by no group size.
  if (!config.Has("group_size")) {
    scheme.rules.push_back(scheme.rules.back());
    scheme.rules.back().coding.group = 0;
  }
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

constexpr Coding kAwqCoding = {.packing = Packing::kAwq,
                               .group = 128,
                               .scale_name = "scales",
                               .zeros = true};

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

void ReadFp8(const ConfigReader& config, Scheme& scheme) {
  const std::string name = absl::AsciiStrToLower(config.Text("fmt", "e4m3"));
  absl::string_view format = name;
  for (const char* prefix : {"torch.", "float8_", "fp8_"})
    absl::ConsumePrefix(&format, prefix);
  if (format != "e4m3" && format != "e4m3fn")
    config.Refuse("fmt", "only e4m3 is implemented");
  Coding coding = {.packing = Packing::kBytes,
                   .format = WeightFormat::kFp8,
                   .group_rows = 0};
  if (config.Has("weight_block_size"))
    ReadBlockSize(config, "weight_block_size", coding);
  // Both names mean a factor. Each is usual for one kind of groups.
  const bool blocks = coding.group_rows > 0;
  for (const bool inverse : {blocks, !blocks}) {
    coding.scale_name = inverse ? "weight_scale_inv" : "weight_scale";
    scheme.rules.push_back({{.kinds = {Kind::kLinear}}, coding});
  }
  for (const char* key : {"modules_to_not_convert", "ignored_layers"}) {
    for (const std::string& module : config.TextList(key)) {
      scheme.ignored.names.insert(module);
      scheme.ignored.substrings.push_back(module + ".");
    }
  }
}

struct Method {
  absl::string_view name;
  void (*read)(const ConfigReader&, Scheme&);
  absl::string_view other_names;  // For --quantization.

  std::set<std::string> Names() const {
    return absl::StrSplit(absl::StrCat(name, " ", other_names), ' ',
                          absl::SkipEmpty());
  }
};

constexpr Method kMethods[] = {{"awq", ReadAwq, "awq_marlin moe_wna16"},
                               {"compressed-tensors", ReadCompressedTensors,
                                "compressed_tensors w8a8_int8 w8a8_fp8"},
                               {"fp8", ReadFp8},
                               {"gptq", ReadGptq, "gptq_marlin moe_wna16"},
                               {"modelopt", ReadModelOpt, "modelopt_fp8"},
                               {"paroquant", ReadParoQuant}};

bool IsModelOpt(const ConfigReader& config) {
  return config.Has("quantization") || config.Has("quant_algo");
}

void ReadMethod(const ConfigReader& config, absl::string_view fallback,
                Scheme& scheme) {
  scheme.method = absl::AsciiStrToLower(
      config.Text("quant_method", IsModelOpt(config) ? "modelopt" : fallback));
  if (scheme.method == "compressed_tensors" || scheme.method == "sparseml")
    scheme.method = "compressed-tensors";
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
  for (const ConfigReader& level :
       {config, config.Object("text_config").value_or(config)}) {
    for (const char* key : {"quantization_config", "compression_config"}) {
      if (const std::optional<ConfigReader> object = level.Object(key)) {
        ReadMethod(*object,
                   object->Has("config_groups") ? "compressed-tensors" : "",
                   scheme);
        return true;
      }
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

int64_t ReadGroupSize(const ConfigReader& config, const std::string& key,
                      int64_t fallback) {
  const int64_t group =
      std::max<int64_t>(0, config.Integer(key, -1, kMaxGroupSize, fallback));
  if (group % kQuantBlock == 0) return group;
  config.Refuse(key, absl::StrCat("must be -1 or a multiple of ", kQuantBlock));
  return kQuantBlock;
}

void ReadBlockSize(const ConfigReader& config, const std::string& key,
                   Coding& coding) {
  std::vector<int64_t> sizes;
  if (config.IsText(key)) {
    for (const absl::string_view size :
         absl::StrSplit(config.Text(key, ""), 'x')) {
      if (!absl::SimpleAtoi(size, &sizes.emplace_back())) sizes.back() = 0;
    }
  } else {
    sizes = config.IntegerList(key);
  }
  const auto is_size = [](int64_t size) {
    return 0 < size && size <= kMaxGroupSize;
  };
  if (sizes.size() == 2 && absl::c_all_of(sizes, is_size) &&
      sizes[1] % kQuantBlock == 0) {
    coding.group_rows = sizes[0];
    coding.group = sizes[1];
  } else if (!config.WasRefused(key)) {
    config.Refuse(
        key,
        absl::StrCat("must be [rows, columns], with columns a multiple of ",
                     kQuantBlock));
  }
}

void AddPattern(const ConfigReader& config, const std::string& key,
                absl::string_view pattern, Selector& selector) {
  if (absl::StatusOr<NamePattern> compiled = NamePattern::Compile(pattern);
      compiled.ok()) {
    selector.patterns.push_back(*std::move(compiled));
  } else {
    config.Refuse(key, compiled.status().message());
  }
}

Selector::Match Selector::Of(const Module& module) const {
  if (names.contains(module.name)) return Match::kName;
  if (absl::c_any_of(patterns,
                     [&](const NamePattern& pattern) {
                       return pattern.MatchesStart(module.name);
                     }) ||
      absl::c_any_of(substrings, [&](const std::string& part) {
        return absl::StrContains(module.name, part);
      })) {
    return Match::kPattern;
  }
  return kinds.contains(module.kind) ? Match::kKind : Match::kNone;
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

Element Scheme::UsualScales(DType floats) const {
  if (method == "fp8" || method == "modelopt") return Element::kF32;
  if (method != "compressed-tensors" || floats == DType::kF16)
    return Element::kF16;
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
