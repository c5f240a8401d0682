#include "common/adapter/config.h"

#include <functional>
#include <map>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/adapter/adapter.h"
#include "common/base/config_reader.h"
#include "common/base/status.h"
#include "nlohmann/json.hpp"

namespace anyshard::adapter {
namespace {

constexpr size_t kMaxPatterns = 16384;

// Switches for what is not plain LoRA. So is every key that ends in "_config",
// but for those that only steer training.
constexpr const char* kVariants[] = {
    "use_dora",          "lora_bias",
    "modules_to_save",   "fan_in_fan_out",
    "layer_replication", "trainable_token_indices",
    "use_qalora",        "alora_invocation_tokens",
    "use_bdlora"};
constexpr const char* kTrainingConfigs[] = {"eva_config", "megatron_config",
                                            "runtime_config", "velora_config"};

// The ways to start training that leave the base weights as they are.
constexpr const char* kPlainStarts[] = {"gaussian", "eva", "orthogonal", "mica",
                                        "nora"};

bool IsSet(const Json& value) {
  return value.is_boolean() ? value.get<bool>() : !value.empty();
}

void RefuseVariants(const Json& json, const ConfigReader& config) {
  if (config.Text("peft_type", "LORA") != "LORA")
    config.Refuse("peft_type", "only LORA is implemented");
  if (config.Text("bias", "none") != "none")
    config.Refuse("bias", "trained biases are not implemented");
  for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) {
    const bool variant = absl::c_linear_search(kVariants, key) ||
                         (key.ends_with("_config") &&
                          !absl::c_linear_search(kTrainingConfigs, key));
    if (variant && IsSet(value)) config.Refuse(key, "that is not implemented");
  }
  const auto start = json.find("init_lora_weights");
  if (start != json.end() && start->is_string() &&
      !absl::c_linear_search(
          kPlainStarts, absl::AsciiStrToLower(start->get<std::string>()))) {
    config.Refuse("init_lora_weights",
                  "such an adapter needs altered base weights: save it with "
                  "path_initial_model_for_weight_conversion");
  }
}

using KeyOrder = std::map<std::string, std::vector<std::string>>;

// The keys of each member of the document as they are written. Json sorts them.
KeyOrder ReadKeyOrder(absl::string_view text) {
  KeyOrder order;
  std::string member;
  const auto note = [&](int depth, Json::parse_event_t event, Json& parsed) {
    if (event != Json::parse_event_t::key) return true;
    if (depth == 1) member = parsed.get<std::string>();
    if (depth == 2) order[member].push_back(parsed.get<std::string>());
    return true;
  };
  std::ignore =
      Json::parse(text.begin(), text.end(), note, /*allow_exceptions=*/false);
  return order;
}

using NumberReader =
    std::function<double(const ConfigReader&, const std::string& key)>;

PatternedValue ReadPatterned(const ConfigReader& config, KeyOrder& order,
                             const std::string& usual,
                             const std::string& exceptions,
                             const NumberReader& read) {
  PatternedValue value(read(config, usual));
  const std::optional<ConfigReader> patterns = config.Object(exceptions);
  if (!patterns) return value;
  if (order[exceptions].size() > kMaxPatterns) {
    config.Refuse(exceptions,
                  absl::StrCat("the limit is ", kMaxPatterns, " patterns"));
    return value;
  }
  for (const std::string& pattern : order[exceptions]) {
    const absl::Status status = value.Except(pattern, read(*patterns, pattern));
    if (!status.ok()) patterns->Refuse(pattern, status.message());
  }
  return value;
}

bool IsBefore(absl::string_view version, std::pair<int, int> other) {
  const std::vector<absl::string_view> parts = absl::StrSplit(version, '.');
  std::pair<int, int> numbers;
  return parts.size() < 2 || !absl::SimpleAtoi(parts[0], &numbers.first) ||
         !absl::SimpleAtoi(parts[1], &numbers.second) || numbers < other;
}

}  // namespace

absl::Status PatternedValue::Except(absl::string_view pattern, double value) {
  ASSIGN_OR_RETURN(
      quant::NamePattern compiled,
      quant::NamePattern::Compile(absl::StrCat(R"((.*\.)?()", pattern, ")$")));
  exceptions_.push_back({std::move(compiled), value});
  return absl::OkStatus();
}

double PatternedValue::At(absl::string_view path) const {
  for (const Exception& exception : exceptions_) {
    if (exception.pattern.MatchesStart(path)) return exception.value;
  }
  return usual_;
}

absl::StatusOr<AdapterConfig> ParseAdapterConfig(
    absl::string_view text, std::vector<std::string>& problems) {
  ASSIGN_OR_RETURN(const Json json, ParseJson(text, kAdapterConfigFile));
  if (!json.is_object()) {
    return absl::InvalidArgumentError(
        absl::StrCat(kAdapterConfigFile, " is not a JSON object"));
  }
  const ConfigReader config(json, problems);
  RefuseVariants(json, config);
  KeyOrder order = ReadKeyOrder(text);
  const bool lists_modules =
      config.Has("target_modules") && json.at("target_modules").is_array() &&
      !config.Has("layers_to_transform") && !config.Has("exclude_modules");
  return AdapterConfig{
      .rank = ReadPatterned(
          config, order, "r", "rank_pattern",
          [](const ConfigReader& object, const std::string& key) {
            return static_cast<double>(object.Integer(key, 1, kMaxAdapterRank));
          }),
      .alpha =
          ReadPatterned(config, order, "lora_alpha", "alpha_pattern",
                        [](const ConfigReader& object, const std::string& key) {
                          return object.Number(key);
                        }),
      .rank_stabilized = config.Flag("use_rslora", false),
      .transposed_experts = IsBefore(config.Text("peft_version", ""), {0, 19}),
      .modules = lists_modules ? config.TextList("target_modules")
                               : std::vector<std::string>(),
      .parameters = config.TextList("target_parameters")};
}

}  // namespace anyshard::adapter
