#include "coordinator/text/chat/value_delimiter.h"

#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "coordinator/text/chat/literal.h"

namespace anyshard::chat {
namespace {

constexpr size_t kMaxNameBytes = 256;
// Text that is still undecided at this length is not read again for each unit.
constexpr size_t kMaxLookaheadBytes = 1024;

}  // namespace

// The tags at which a value may end.
struct ValueDelimiter::Seam {
  enum Kind { kNone, kKey, kCallEnd, kTurnEnd };

  Kind kind = kNone;
  bool closes_value = false;  // Qwen may forget that tag.
  bool closes_call = false;   // With all the tags that this takes.
  bool is_exact = false;      // Laid out as the template does it.
  std::string key;
};

// Reads tags off a text, and notes whether more text could change the outcome.
class ValueDelimiter::Cursor {
 public:
  Cursor(const ValueDelimiter& owner, absl::string_view text)
      : markers_(owner.markers_), tags_(markers_.tags), rest_(text) {}

  absl::string_view rest() const { return rest_; }
  bool ran_out() const { return ran_out_; }

  bool Take(absl::string_view tag) {
    if (tag.empty()) return false;
    if (absl::ConsumePrefix(&rest_, tag)) return true;
    ran_out_ |= absl::StartsWith(tag, rest_);
    return false;
  }

  absl::string_view TakeSpace() {
    const absl::string_view solid = absl::StripLeadingAsciiWhitespace(rest_);
    return TakeBytes(rest_.size() - solid.size());
  }

  // Takes the white space before `tag` only with it.
  bool TakeSpaced(absl::string_view tag) {
    const absl::string_view before = rest_;
    TakeSpace();
    if (Take(tag)) return true;
    rest_ = before;
    return false;
  }

  // From a key to the start of its value. Empty if there is no such thing.
  std::string TakeKey() {
    const absl::string_view tag = TakeName();
    const bool ends = tags_.names_in_tags ? Take(tags_.end)
                                          : Take(markers_.close_key) &&
                                                TakeSpaced(markers_.open_value);
    return ends ? tags_.KeyIn(tag) : "";
  }

  // From the opening of a call to the start of its first value.
  bool TakeHead() {
    if (!tags_.shares_outer_tag && !Take(markers_.open[0])) return false;
    if (tags_.nests()) TakeSpace();
    if (tags_.names_in_tags && !Take(markers_.open[1])) return false;
    return !TakeName().empty() && (!tags_.names_in_tags || Take(tags_.end)) &&
           TakeSpaced(markers_.open_key) && !TakeKey().empty();
  }

 private:
  absl::string_view TakeBytes(size_t size) {
    return std::exchange(rest_, rest_.substr(size)).substr(0, size);
  }

  absl::string_view TakeName() {
    const absl::string_view near = rest_.substr(0, kMaxNameBytes);
    const size_t size = near.find_first_of(
        tags_.names_in_tags && tags_.end == ">" ? "<>\n" : "<\n");
    if (size != near.npos) return absl::StripAsciiWhitespace(TakeBytes(size));
    ran_out_ |= near.size() == rest_.size();
    return "";
  }

  const CallMarkers& markers_;
  const TagLayout& tags_;
  absl::string_view rest_;
  bool ran_out_ = false;
};

void ValueDelimiter::BeginCall(const ToolParameters& parameters) {
  parameters_ = &parameters;
  keys_.clear();
}

void ValueDelimiter::BeginValue(absl::string_view key, ArgumentType type) {
  keys_.emplace(key);
  type_ = type;
  has_lines_ = tried_literal_ = false;
  is_empty_ = true;
}

ValueDelimiter::Verdict ValueDelimiter::Judge(absl::string_view value,
                                              absl::string_view ahead) {
  if (waits_for_the_end_) return Verdict::kUnknown;
  const size_t place = ahead.size();
  if (place > text_until_) return Verdict::kText;
  Cursor head(*this, ahead);
  const bool at_head = head.TakeHead();
  Cursor cursor(*this, ahead);
  const Seam seam = ReadSeam(cursor, has_lines_, is_empty_);
  const bool at_seam = seam.closes_value || seam.kind != Seam::kNone;

  Verdict verdict = Verdict::kText;
  if (survey_) {
    if (at_head) {
      const auto quoted = survey_->quoted_calls.find(place);
      if (quoted != survey_->quoted_calls.end()) {
        text_until_ = quoted->second;
      } else if (survey_->cut_off) {
        text_until_ = 0;
      }
    }
    if ((at_head || at_seam) && MayEndInALiteral(value))
      SkipLiteral(place + value.size());
    if (at_seam && place <= text_until_ && EndsValue(seam, place))
      verdict = Verdict::kEnd;
  } else {
    if (at_head || (at_seam && MayEndInALiteral(value))) {
      verdict = Verdict::kUnknown;
      waits_for_the_end_ = true;
      tried_literal_ = false;
    } else {
      verdict = head.ran_out() ? Verdict::kUnknown : JudgeEarly(seam, cursor);
      waits_for_the_end_ =
          verdict == Verdict::kUnknown &&
          (!(head.ran_out() || cursor.ran_out()) || place > kMaxLookaheadBytes);
    }
  }
  if (verdict == Verdict::kText) is_empty_ = false;
  return verdict;
}

void ValueDelimiter::EndTurn(absl::string_view value, absl::string_view ahead,
                             bool cut_off) {
  waits_for_the_end_ = false;
  Survey& survey = survey_.emplace(
      Survey{.text = absl::StrCat(value, ahead), .cut_off = cut_off});
  // Heads and ends of calls pair up like brackets. A pair is a quotation if the
  // call around it ends as well.
  struct OpenCall {
    size_t start = 0;
    std::vector<std::pair<size_t, size_t>> inner;
  };
  std::vector<OpenCall> open(1);
  std::optional<size_t> last_end;
  while (!ahead.empty()) {
    const size_t place = ahead.size();
    if (Cursor(*this, ahead).TakeHead()) {
      open.push_back({.start = place});
      if (last_end) survey.ends_before_a_call.insert(*last_end);
    }
    Cursor cursor(*this, ahead);
    const Seam seam =
        ReadSeam(cursor, has_lines_, is_empty_ && place == survey.text.size());
    if (!seam.closes_value) {
      ahead.remove_prefix(1);
      continue;
    }
    // Prose after a whole call may end by mentioning the tag.
    if (seam.kind == Seam::kTurnEnd && !cut_off && last_end &&
        !survey.ends_before_a_call.contains(*last_end))
      break;
    last_end = seam.closes_call ? std::optional(place) : std::nullopt;
    if (seam.is_exact) survey.last_exact_seam = place;
    if (seam.is_exact && seam.kind == Seam::kKey)
      survey.last_exact_key[seam.key] = place;
    if (seam.is_exact && (seam.closes_call || seam.kind == Seam::kTurnEnd)) {
      const OpenCall call = std::exchange(open.back(), {});
      survey.quoted_calls.insert(call.inner.begin(), call.inner.end());
      if (open.size() > 1) {
        open.pop_back();
        open.back().inner.emplace_back(call.start, cursor.rest().size());
      }
    }
    ahead.remove_prefix(ahead.find(markers_.close_value) + 1);
  }
}

ValueDelimiter::Seam ValueDelimiter::ReadSeam(Cursor& cursor, bool has_lines,
                                              bool at_line_start) const {
  Seam seam;
  const TagLayout& tags = markers_.tags;
  const bool starts_line = tags.values_on_lines &&
                           (cursor.Take("\n") || (has_lines && at_line_start));
  seam.closes_value = cursor.Take(markers_.close_value);
  if (!seam.closes_value && !starts_line) return seam;
  const absl::string_view gap = seam.closes_value ? cursor.TakeSpace() : "";
  bool has_own_line =
      starts_line && (absl::EndsWith(gap, "\n") || cursor.rest().empty());

  if (cursor.Take(markers_.open_key)) {
    seam.key = cursor.TakeKey();
    if (!seam.key.empty()) seam.kind = Seam::kKey;
    if (has_lines) has_own_line &= cursor.Take("\n");
  } else if (cursor.Take(markers_.close[1])) {
    seam.kind = Seam::kCallEnd;
    seam.closes_call = cursor.TakeSpaced(markers_.close[0]) || !tags.nests();
  } else if (cursor.Take(markers_.close[0])) {
    seam.kind = Seam::kCallEnd;
    seam.closes_call = !tags.nests();
  }
  if (seam.kind == Seam::kNone && seam.closes_value && cursor.ran_out())
    seam.kind = Seam::kTurnEnd;
  seam.is_exact = seam.closes_value && seam.kind != Seam::kNone &&
                  (has_own_line || !has_lines);
  return seam;
}

bool ValueDelimiter::MayTake(absl::string_view key) const {
  return parameters_->Allows(key) && !keys_.contains(key);
}

// Whether `value` is the start of an array or an object, within whose strings
// no tag counts. Looks only once for each value.
bool ValueDelimiter::MayEndInALiteral(absl::string_view value) {
  if (std::exchange(tried_literal_, true)) return false;
  value = absl::StripLeadingAsciiWhitespace(value);
  return (absl::StartsWith(value, "[") || absl::StartsWith(value, "{")) &&
         !ConsumeLiteral(value);
}

void ValueDelimiter::SkipLiteral(size_t start) {
  absl::string_view rest = survey_->text;
  rest.remove_prefix(rest.size() - start);
  if (ConsumeLiteral(rest) &&
      Cursor(*this, rest).TakeSpaced(markers_.close_value))
    text_until_ = rest.size();
}

ValueDelimiter::Verdict ValueDelimiter::JudgeEarly(const Seam& seam,
                                                   Cursor& cursor) const {
  const bool may_be_string = type_.Allows(jinja::Kind::kString);
  if (seam.closes_value && !may_be_string) return Verdict::kEnd;
  if (cursor.ran_out()) return Verdict::kUnknown;
  if (seam.kind == Seam::kNone) return Verdict::kText;
  if (!may_be_string) return Verdict::kEnd;
  if (seam.kind == Seam::kKey) {
    if (!seam.is_exact) return Verdict::kUnknown;
    return MayTake(seam.key) ? Verdict::kEnd : Verdict::kText;
  }
  cursor.TakeSpace();
  return seam.is_exact && cursor.TakeHead() ? Verdict::kEnd : Verdict::kUnknown;
}

bool ValueDelimiter::EndsValue(const Seam& seam, size_t place) const {
  if (!type_.Allows(jinja::Kind::kString)) return true;
  if (seam.kind == Seam::kNone) return false;
  const bool is_last_chance =
      place <= survey_->last_exact_seam && (seam.is_exact || !survey_->cut_off);
  if (seam.kind != Seam::kKey) {
    // An empty value may have one newline in all, which the survey counted in.
    return is_last_chance || survey_->ends_before_a_call.contains(place) ||
           (is_empty_ && survey_->ends_before_a_call.contains(place + 1));
  }
  if (!MayTake(seam.key)) return false;
  if (seam.is_exact || is_last_chance) return true;
  const auto exact = survey_->last_exact_key.find(seam.key);
  return parameters_->required.contains(seam.key) && !survey_->cut_off &&
         (exact == survey_->last_exact_key.end() || exact->second > place);
}

}  // namespace anyshard::chat
