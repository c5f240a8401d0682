// What an adapter_config.json says about the arithmetic.

#ifndef ANYSHARD_COMMON_ADAPTER_CONFIG_H_
#define ANYSHARD_COMMON_ADAPTER_CONFIG_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/quant/name_pattern.h"

namespace anyshard::adapter {

inline constexpr char kAdapterConfigFile[] = "adapter_config.json";

// A number, and exceptions to it for the modules that match a pattern.
class PatternedValue {
 public:
  explicit PatternedValue(double usual = 0) : usual_(usual) {}

  // `pattern` is a regular expression for a whole path, or for what follows one
  // of its dots. Earlier ones win.
  absl::Status Except(absl::string_view pattern, double value);

  double At(absl::string_view path) const;

 private:
  struct Exception {
    quant::NamePattern pattern;
    double value;
  };

  double usual_;
  std::vector<Exception> exceptions_;
};

struct AdapterConfig {
  PatternedValue rank;
  PatternedValue alpha;
  bool rank_stabilized = false;
  // Before 0.19, PEFT took stacked experts for [experts, in, out].
  bool transposed_experts = false;
  // Ends of the paths that are adapted in every layer. May be incomplete.
  std::vector<std::string> modules;
  // Ends of the paths that are adapted as parameters, not as modules.
  std::vector<std::string> parameters;
};

// Adds a line to `problems` for each field that is wrong or not implemented.
// Fails only if `text` is no JSON object.
absl::StatusOr<AdapterConfig> ParseAdapterConfig(
    absl::string_view text, std::vector<std::string>& problems);

}  // namespace anyshard::adapter

#endif  // ANYSHARD_COMMON_ADAPTER_CONFIG_H_
