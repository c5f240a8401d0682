#include "coordinator/text/tokenizer/normalizer.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "coordinator/text/tokenizer/tokenizer_json.h"
#include "coordinator/text/unicode.h"

namespace anyshard::text {

Normalizer::Normalizer(const JsonField& config) {
  double growth = 1;
  for (const JsonField& step : PipelineSteps(config, "normalizers")) {
    const absl::string_view type = step["type"].String();
    if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
      const NormalForm form = {.composed = type.back() == 'C',
                               .compatibility = type[2] == 'K'};
      steps_.emplace_back(
          [form](absl::string_view text) { return ToNormalForm(text, form); });
    } else if (type == "Prepend") {
      const std::string prefix(step["prepend"].String());
      growth *= static_cast<double>(1 + prefix.size());
      steps_.emplace_back([prefix](absl::string_view text) {
        return text.empty() ? "" : absl::StrCat(prefix, text);
      });
    } else if (type == "Replace") {
      const std::string from = ReadReplacePattern(step);
      const std::string to(step["content"].String());
      growth *= std::max(1.0, static_cast<double>(to.size()) /
                                  static_cast<double>(from.size()));
      steps_.emplace_back([from, to](absl::string_view text) {
        return absl::StrReplaceAll(text, {{from, to}});
      });
    } else {
      step["type"].Refuse("only NFC, NFD, NFKC, NFKD, Prepend and Replace are");
    }
  }
  if (growth > kMaxNormalizerGrowth) {
    config.Fail(absl::StrCat("can lengthen a text by more than the limit of ",
                             kMaxNormalizerGrowth, " times"));
  }
}

std::string Normalizer::Apply(absl::string_view text) const {
  std::string result(text);
  for (const auto& step : steps_) result = step(result);
  return result;
}

std::string ReadReplacePattern(const JsonField& step) {
  const JsonField pattern = step["pattern"];
  if (pattern["Regex"].present()) pattern["Regex"].Refuse("only a String is");
  const absl::string_view text = pattern["String"].String();
  if (!text.empty()) return std::string(text);
  pattern["String"].Fail("is empty");
  return " ";
}

}  // namespace anyshard::text
