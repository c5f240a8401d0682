#include "coordinator/text/tokenizer/tokenizer_json.h"

#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "coordinator/text/tokenizer/tokenizer.h"
#include "coordinator/text/unicode.h"
#include "nlohmann/json.hpp"

namespace anyshard::text {
namespace {

class Reader final : public nlohmann::json_sax<Json> {
 public:
  // False without a problem() if `text` is not JSON or is nested too deep.
  bool Parse(absl::string_view text) {
    return Json::sax_parse(text.begin(), text.end(), this);
  }
  const std::string& problem() const { return problem_; }

  absl::StatusOr<TokenizerJson> Finish(absl::string_view name) && {
    if (!root_.is_object()) problem_ = "the top level must be an object";
    if (!problem_.empty()) {
      return absl::InvalidArgumentError(absl::StrCat(name, ": ", problem_));
    }
    out_.settings = std::make_shared<Json>(std::move(root_));
    return std::move(out_);
  }

  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value); }
  bool number_integer(int64_t value) override { return Add(value); }
  bool number_float(double value, const std::string& /*text*/) override {
    return Add(value);
  }
  bool number_unsigned(uint64_t value) override {
    if (place_ != kVocab || value > kMaxTokenId) return Add(value);
    out_.tokens.Add(key_);
    out_.ids.push_back(static_cast<int32_t>(value));
    return true;
  }
  bool string(std::string& value) override {
    if (place_ == kMerges) return AddSpacedMerge(value);
    if (place_ != kPair) return Add(value);
    out_.merges.Add(value);
    return true;
  }
  bool key(std::string& value) override {
    key_ = value;
    return true;
  }
  bool start_object(size_t /*size*/) override {
    if (!Add(Json::object())) return false;
    if (open_.size() == 2) in_model_ = key_ == "model";
    if (IsModelMember("vocab")) place_ = kVocab;
    return true;
  }
  bool start_array(size_t /*size*/) override {
    if (place_ == kMerges) {
      place_ = kPair;
      return true;
    }
    if (!Add(Json::array())) return false;
    if (open_.size() == 2) in_model_ = false;
    if (IsModelMember("merges")) place_ = kMerges;
    return true;
  }
  bool end_object() override { return Close(); }
  bool end_array() override {
    if (place_ != kPair) return Close();
    if (out_.merges.size() != 2 * (merge_count_ + 1)) return BadMerge();
    ++merge_count_;
    place_ = kMerges;
    return true;
  }
  bool binary(Json::binary_t& /*value*/) override { return false; }
  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    return false;
  }

 private:
  enum Place { kSettings, kVocab, kMerges, kPair };

  bool IsModelMember(absl::string_view name) const {
    return in_model_ && open_.size() == 3 && key_ == name;
  }

  // Adds a value to the settings, and enters it if it is a container.
  bool Add(Json value) {
    if (place_ == kVocab) {
      problem_ = absl::StrCat("model.vocab must give \"",
                              absl::CHexEscape(key_.substr(0, 80)),
                              "\" an id from 0 to ", kMaxTokenId);
      return false;
    }
    if (place_ != kSettings) return BadMerge();
    Json& slot = open_.empty()              ? root_
                 : open_.back()->is_array() ? open_.back()->emplace_back()
                                            : (*open_.back())[key_];
    slot = std::move(value);
    if (slot.is_structured()) open_.push_back(&slot);
    return open_.size() <= kMaxJsonDepth;
  }

  bool Close() {
    open_.pop_back();
    place_ = kSettings;
    return true;
  }

  bool AddSpacedMerge(absl::string_view merge) {
    if (absl::StartsWith(merge, "#version")) return true;
    const size_t space = merge.find(' ');
    if (space == absl::string_view::npos || space != merge.rfind(' ')) {
      return BadMerge();
    }
    out_.merges.Add(merge.substr(0, space));
    out_.merges.Add(merge.substr(space + 1));
    ++merge_count_;
    return true;
  }

  bool BadMerge() {
    problem_ = absl::StrCat("model.merges[", merge_count_,
                            R"(] must have the form "a b" or ["a", "b"])");
    return false;
  }

  Json root_ = Json::object();
  std::vector<Json*> open_;  // The containers around the current value.
  std::string key_;
  bool in_model_ = false;
  Place place_ = kSettings;
  size_t merge_count_ = 0;
  TokenizerJson out_;
  std::string problem_;
};

void CollectSteps(const JsonField& stage, absl::string_view list_key,
                  std::vector<JsonField>& steps) {
  if (stage["type"].String() != "Sequence") {
    steps.push_back(stage);
    return;
  }
  for (const JsonField& item : stage[list_key].Items()) {
    CollectSteps(item, list_key, steps);
  }
}

}  // namespace

absl::StatusOr<TokenizerJson> ParseTokenizerJson(absl::string_view text,
                                                 absl::string_view name) {
  if (text.size() > kMaxTokenizerBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat(name, " is larger than the limit of ",
                     FormatBytes(kMaxTokenizerBytes)));
  }
  Reader reader;
  if (!reader.Parse(text) && reader.problem().empty()) {
    return ParseJson(text, name).status();  // It says what is wrong, and where.
  }
  return std::move(reader).Finish(name);
}

absl::StatusOr<TokenizerJson> ReadTokenizerJson(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string text,
                   ReadTextFile(path, kMaxTokenizerBytes));
  return ParseTokenizerJson(text, path);
}

absl::string_view OneCharacter(const JsonField& field) {
  const absl::string_view text = field.String();
  if (!text.empty() && ScanUtf8(text).size == text.size()) return text;
  field.Expected("one character");
  return " ";
}

std::vector<JsonField> PipelineSteps(const JsonField& stage,
                                     absl::string_view list_key) {
  std::vector<JsonField> steps;
  if (stage.present()) CollectSteps(stage, list_key, steps);
  if (steps.size() > kMaxPipelineSteps) {
    stage.Fail(absl::StrCat("has more than the limit of ", kMaxPipelineSteps,
                            " steps"));
    steps.clear();
  }
  return steps;
}

}  // namespace anyshard::text
