#ifndef ANYSHARD_COMMON_QUANT_SELECTOR_H_
#define ANYSHARD_COMMON_QUANT_SELECTOR_H_

#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "common/quant/module.h"
#include "common/quant/name_pattern.h"

namespace anyshard::quant {

// `name` without any "model." and "language_model." in front, on which a config
// and its checkpoint often disagree.
absl::string_view LocalName(absl::string_view name);

// A set of modules. Configs list thousands and models have tens of thousands,
// so only what needs a regular expression gets one.
struct Selector {
  // How a module is in the set. Lower is closer.
  enum class Match { kName, kPattern, kExpert, kKind, kNone };

  Match Of(const Module& module) const;

  // These three are held against the LocalName. A path is any run of its words:
  // "mlp.gate" is in "layers.0.mlp.gate", but not in "layers.0.mlp.gate_proj".
  absl::flat_hash_set<std::string> names;
  absl::flat_hash_set<std::string> paths;
  std::vector<std::string> prefixes;

  std::vector<NamePattern> patterns;
  std::vector<std::string> substrings;
  bool experts = false;
  std::set<Module::Kind> kinds;
};

}  // namespace anyshard::quant

#endif  // ANYSHARD_COMMON_QUANT_SELECTOR_H_
