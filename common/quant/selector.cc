#include "common/quant/selector.h"

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"

namespace anyshard::quant {
namespace {

bool HasAnyPath(absl::string_view name,
                const absl::flat_hash_set<std::string>& paths) {
  while (!paths.empty()) {
    const size_t first_dot = name.find('.');
    for (size_t end = first_dot; end != absl::string_view::npos;
         end = name.find('.', end + 1)) {
      if (paths.contains(name.substr(0, end))) return true;
    }
    if (paths.contains(name)) return true;
    if (first_dot == absl::string_view::npos) break;
    name.remove_prefix(first_dot + 1);
  }
  return false;
}

}  // namespace

absl::string_view LocalName(absl::string_view name) {
  while (absl::ConsumePrefix(&name, "model.") ||
         absl::ConsumePrefix(&name, "language_model.")) {
  }
  return name;
}

Selector::Match Selector::Of(const Module& module) const {
  const absl::string_view name = module.name();
  const absl::string_view local = LocalName(name);
  if (names.contains(local) || paths.contains(local)) return Match::kName;
  const auto starts = [&](const std::string& prefix) {
    return absl::StartsWith(local, prefix);
  };
  const auto matches = [&](const NamePattern& pattern) {
    return pattern.MatchesStart(name);
  };
  const auto occurs = [&](const std::string& part) {
    return absl::StrContains(name, part);
  };
  if (HasAnyPath(local, paths) || absl::c_any_of(prefixes, starts) ||
      absl::c_any_of(patterns, matches) || absl::c_any_of(substrings, occurs))
    return Match::kPattern;
  if (experts && module.is_expert) return Match::kExpert;
  return kinds.contains(module.kind) ? Match::kKind : Match::kNone;
}

}  // namespace anyshard::quant
