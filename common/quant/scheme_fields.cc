#include "common/quant/scheme_fields.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace anyshard::quant {
namespace {

constexpr int64_t kMaxGroupSize = 1 << 22;

}  // namespace

void RequireText(const ConfigReader& config, const char* key,
                 absl::string_view value) {
  if (!absl::EqualsIgnoreCase(config.Text(key, value), value))
    config.Refuse(key, absl::StrCat("only ", value, " is implemented"));
}

void RequireGroupSize(const ConfigReader& config, const Coding& coding) {
  if (coding.group > 0 && config.Integer("group_size", -1, kMaxGroupSize,
                                         coding.group) != coding.group) {
    config.Refuse("group_size",
                  absl::StrCat("that format has groups of ", coding.group));
  }
}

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

void AddGlob(const ConfigReader& config, const std::string& key,
             absl::string_view glob, Selector& selector) {
  glob = LocalName(glob);
  const size_t wildcard = glob.find_first_of("*?[");
  if (wildcard == absl::string_view::npos) {
    selector.paths.emplace(absl::StripSuffix(glob, "."));
  } else if (glob.substr(wildcard) == "*" && absl::StrContains(glob, '.')) {
    selector.prefixes.emplace_back(glob.substr(0, wildcard));
  } else {
    const std::string pattern =
        absl::StrReplaceAll(glob, {{".", "\\."}, {"*", ".*"}, {"?", "."}});
    AddPattern(config, key,
               absl::StrCat("((language_)?model\\.)*", pattern, "($|\\.)"),
               selector);
  }
}

void AddPath(const ConfigReader& config, const std::string& key,
             absl::string_view path, Selector& selector) {
  // No regular expression starts with a star.
  if (absl::StartsWith(path, "*") ||
      path.find_first_of("*+?^$([{|\\") == absl::string_view::npos) {
    return AddGlob(config, key, path, selector);
  }
  AddPattern(
      config, key,
      absl::StrCat("(?:.*\\.)?(?:", LocalName(path), ")(?:$|\\.|(?<=\\.))"),
      selector);
}

}  // namespace anyshard::quant
