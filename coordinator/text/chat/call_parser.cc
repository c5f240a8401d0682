#include "coordinator/text/chat/call_parser.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/base/random.h"
#include "coordinator/text/chat/call_head.h"
#include "coordinator/text/chat/call_id.h"
#include "coordinator/text/chat/literal.h"
#include "coordinator/text/jinja/from_json.h"

namespace anyshard::chat {
namespace {

using jinja::Value;

// Past this, an opening marker was only mentioned. OpenAI allows names of 64.
constexpr size_t kMaxHeadBytes = 256;

absl::string_view Trim(absl::string_view text) {
  return absl::StripAsciiWhitespace(text);
}

// Undefined if `json` is malformed.
Value Parse(absl::string_view json, jinja::Arena& arena) {
  return jinja::ValueFromJson(json, "", arena).value_or(Value());
}

bool EndsInArgumentsKey(absl::string_view json) {
  json = absl::StripTrailingAsciiWhitespace(json);
  if (!absl::ConsumeSuffix(&json, ":")) return false;
  json = absl::StripTrailingAsciiWhitespace(json);
  return absl::EndsWith(json, "\"arguments\"") ||
         absl::EndsWith(json, "\"parameters\"");
}

}  // namespace

CallParser::CallParser(ToolCallFormat format, ToolSet tools, int earlier_calls,
                       bool tokens_end_values)
    : format_(format),
      markers_(MarkersOf(format)),
      all_markers_(markers_.All()),
      tools_(std::move(tools)),
      earlier_calls_(earlier_calls),
      tokens_end_values_(tokens_end_values),
      delimiter_(markers_) {}

void CallParser::Push(absl::string_view unit) {
  if (format_ == ToolCallFormat::kNone)
    return absl::StrAppend(&delta_.content, unit);
  if (state_ != State::kValue || tokens_end_values_) return Step(unit);
  absl::StrAppend(&ahead_, unit);
  Drain();
}

void CallParser::Finish(bool cut_off) {
  if (state_ == State::kValue) {
    delimiter_.EndTurn(held_, ahead_, cut_off);
    Drain();
  }
  if (!cut_off) CloseCall();
  if (state_ == State::kArguments) AddJson(gemma_.Flush());
  if (state_ == State::kElements) arguments() += elements_->Flush();
  if (state_ == State::kValue) {
    // The arguments stay open, to show that they are not all there.
    if (!value_type_.is_only_string()) arguments() += '"';
    AppendJsonEscaped(std::exchange(held_, ""), arguments());
  }
  const bool is_announced = state_ > State::kEnvelope;
  ended_in_call_ = is_announced && state_ != State::kEnvelopeEnd &&
                   state_ != State::kTrailer;
  Release();
  if (!is_announced) delta_.content += space_;
  space_.clear();
}

bool CallParser::TakesCallTo(absl::string_view name) const {
  return format_ == ToolCallFormat::kHarmony && IsName(name);
}

void CallParser::OpenCall(absl::string_view name) {
  has_envelope_ = false;
  Announce(name);
  Enter(State::kArguments);
}

bool CallParser::in_value() const {
  if (state_ == State::kElements) return elements_->in_value();
  return state_ == State::kValue ? ahead_.empty() || ahead_ == "\n"
                                 : json_.in_string;
}

bool CallParser::may_be_in_value() const {
  return in_value() || (state_ == State::kValue &&
                        !absl::EndsWith(Trim(ahead_), markers_.close[0]));
}

OutputDelta CallParser::Take() {
  std::erase_if(delta_.tool_calls, [](const ToolCallDelta& call) {
    return call.id.empty() && call.arguments.empty();
  });
  return std::exchange(delta_, {});
}

void CallParser::Step(absl::string_view unit) {
  if (unit == markers_.new_message && !json_.in_string) {
    if (state_ == State::kArguments) CloseArguments();
    unit = "\n";
  }
  Dispatch(unit);
  at_line_start_ = unit == "\n";
}

void CallParser::Drain() {
  using enum ValueDelimiter::Verdict;
  const bool on_lines = markers_.tags.values_on_lines;
  absl::string_view rest = ahead_;
  while (!rest.empty()) {
    if (state_ == State::kValue) {
      if (std::exchange(at_value_start_, false) && on_lines &&
          absl::ConsumePrefix(&rest, "\n")) {
        delimiter_.ExpectLines();
        continue;
      }
      const ValueDelimiter::Verdict verdict = delimiter_.Judge(held_, rest);
      if (verdict == kUnknown) break;
      if (verdict == kEnd) {
        if (on_lines) absl::ConsumePrefix(&rest, "\n");
        absl::ConsumePrefix(&rest, markers_.close_value);
        CloseValue();
        continue;
      }
    }
    const size_t size = UnitSize(all_markers_, rest, /*last=*/true);
    Step(rest.substr(0, size));
    rest.remove_prefix(size);
  }
  ahead_.erase(0, ahead_.size() - rest.size());
}

void CallParser::Dispatch(absl::string_view unit) {
  switch (state_) {
    case State::kContent:
      return OnContent(unit);
    case State::kHead:
      return OnHead(unit);
    case State::kNamed:
      return OnNamed(unit);
    case State::kEnvelope:
      return OnEnvelope(unit);
    case State::kArguments:
      return OnArguments(unit);
    case State::kEnvelopeEnd:
      return OnEnvelopeEnd(unit);
    case State::kPairs:
      return OnPairs(unit);
    case State::kKey:
      return OnKey(unit);
    case State::kValue:
      return OnValue(unit);
    case State::kElements:
      return OnElements(unit);
    case State::kTrailer:
      return OnTrailer(unit);
  }
}

void CallParser::OnContent(absl::string_view unit) {
  quotes_call_ |=
      Opens(unit) && code_span_ == 0 && (backticks_ == 1 || backticks_ == 2);
  if ((Opens(unit) && !quotes_call_) ||
      (format_ == ToolCallFormat::kGlm4 && at_line_start_ &&
       tools_.HasNameStartingWith(unit))) {
    in_sentence_ = has_content_ && space_ == " ";
    return Enter(State::kHead, unit);
  }
  if (format_ == ToolCallFormat::kLlama3 && !has_content_ && unit == "{")
    return OpenEnvelope();
  AddContent(unit);
}

void CallParser::OnHead(absl::string_view unit) {
  if (Opens(unit)) {
    if (!Trim(part()).empty()) Release();
    absl::StrAppend(&held_, unit);
    part_start_ = held_.size();
    return Enter(State::kHead);
  }
  const absl::string_view head = Trim(part());
  bool ends = false;
  std::string name;
  const TagLayout& tags = markers_.tags;
  if (tags.names_in_tags) {
    ends = unit == tags.end;
    if (absl::EndsWith(absl::string_view(held_).substr(0, part_start_),
                       markers_.open[1]))
      name = tags.NameIn(head);
  } else if (format_ == ToolCallFormat::kGlm45) {
    ends = unit == markers_.open_key || Closes(unit);
    name = std::string(head);
  } else if (unit == "{") {
    const bool takes_envelope = format_ == ToolCallFormat::kHermes ||
                                format_ == ToolCallFormat::kLlama3 ||
                                format_ == ToolCallFormat::kMistral;
    if (takes_envelope &&
        (head.empty() || (head == "[" && format_ == ToolCallFormat::kMistral)))
      return OpenEnvelope();
    ends = true;
    name = std::string(NameBeforeJson(format_, part()));
  } else if (Closes(unit) && IsName(NameBeforeJson(format_, part()))) {
    // The model has left out the arguments, since there are none.
    OpenCall(NameBeforeJson(format_, part()));
    for (const absl::string_view brace : {"{", "}"}) Dispatch(brace);
    return Dispatch(unit);
  }
  if (ends && IsName(name)) {
    if (unit == "{") {
      OpenCall(name);
      return Dispatch(unit);
    }
    if (!tags.names_in_tags) return OpenPairs(name, unit);
    // Prose may mention a tag. Of the outer tag, a known name and the tag that
    // comes next, a call has two at least.
    const bool is_wrapped = absl::StrContains(held_, markers_.open[0]) ||
                            (calls_ > 0 && tags.shares_outer_tag);
    if (is_wrapped && tools_.Has(name)) return OpenPairs(name, "");
    if (is_wrapped || tools_.Has(name)) {
      name_ = name;
      absl::StrAppend(&held_, unit);
      return Enter(State::kNamed);
    }
  }
  const bool hopeless = format_ == ToolCallFormat::kGlm4 && !FitsGlm4Head(unit);
  if (ends || hopeless || part().size() >= kMaxHeadBytes) {
    Release();
    return Dispatch(unit);
  }
  absl::StrAppend(&held_, unit);
}

void CallParser::OnNamed(absl::string_view unit) {
  if (Trim(unit).empty()) return absl::StrAppend(&held_, unit);
  if (unit == markers_.open_key ||
      (Closes(unit) && tools_.ParametersOf(name_).required.empty()))
    return OpenPairs(name_, unit);
  Release();
  Dispatch(unit);
}

bool CallParser::FitsGlm4Head(absl::string_view unit) const {
  return tools_.HasNameStartingWith(absl::StrCat(part(), unit)) ||
         (Trim(unit).empty() && tools_.Has(Trim(part())));
}

void CallParser::OpenEnvelope() {
  part_start_ = held_.size();
  has_envelope_ = true;
  arguments_start_ = arguments_end_ = 0;
  Enter(State::kEnvelope, "{");
}

void CallParser::OnEnvelope(absl::string_view unit) {
  if (BreaksJson(unit)) {
    Release();
    return Dispatch(unit);
  }
  if (unit == "{" && json_.depth() == 1 && !json_.in_string &&
      arguments_start_ == 0 && EndsInArgumentsKey(part())) {
    jinja::Arena arena;
    const Value name = Parse(absl::StrCat(part(), "0}"), arena)["name"];
    if (name.is_string() && IsName(name.text())) {
      Announce(name.text());
      return Enter(State::kArguments, unit);
    }
    arguments_start_ = held_.size();
  }
  absl::StrAppend(&held_, unit);
  json_.Scan(unit);
  if (json_.depth() == 1 && arguments_start_ > 0 && arguments_end_ == 0)
    arguments_end_ = held_.size();
  if (json_.depth() == 0) CloseEnvelope();
}

// For calls whose arguments are missing, in a string, or ahead of the name.
void CallParser::CloseEnvelope() {
  jinja::Arena arena;
  const Value call = Parse(part(), arena);
  const Value given =
      call[call["arguments"].is_nothing() ? "parameters" : "arguments"];
  std::string text;
  if (given.is_dict()) {
    text = held_.substr(arguments_start_, arguments_end_ - arguments_start_);
  } else if (given.is_string() && Parse(given.text(), arena).is_dict()) {
    text = std::string(given.text().substr(given.text().find('{')));
  } else if (given.is_nothing() && call.is_dict()) {
    // Other keys would be lost, and suggest that this is plain data.
    const auto entries = call.dict().entries();
    const bool is_bare = std::all_of(
        entries.begin(), entries.end(), [](const jinja::Dict::Entry& entry) {
          const absl::string_view key = entry.first.text();
          return key == "name" || key == "type" || key == "id" ||
                 entry.second.is_nothing();
        });
    if (is_bare) text = "{}";
  }
  if (text.empty() || !call["name"].is_string() || !IsName(call["name"].text()))
    return Release();
  Announce(call["name"].text());
  arguments() += text;
  has_complete_call_ = true;
  Enter(State::kTrailer);
}

void CallParser::OnArguments(absl::string_view unit) {
  if (BreaksJson(unit)) {
    CloseArguments();
    return Dispatch(unit);
  }
  if (format_ == ToolCallFormat::kGemma4) {
    AddJson(gemma_.Push(unit));
  } else {
    AddJson(unit);
  }
  if (json_.depth() > size_t{has_envelope_}) return;
  has_complete_call_ = true;
  Enter(has_envelope_ ? State::kEnvelopeEnd : State::kTrailer);
}

void CallParser::AddJson(absl::string_view json) {
  absl::StrAppend(&arguments(), json);
  absl::StrAppend(&json_arguments_, json);
  json_.Scan(json);
}

// Adds the brackets that the model left out, if nothing else is missing.
void CallParser::CloseArguments() {
  AddJson(gemma_.Flush());
  const std::string closing = json_.Closing(has_envelope_);
  jinja::Arena arena;
  if (Trim(json_arguments_) != "{" &&
      Parse(json_arguments_ + closing, arena).is_dict()) {
    arguments() += closing;
    has_complete_call_ = true;
  }
  Enter(State::kTrailer);
}

void CallParser::CloseCall() {
  if (state_ == State::kValue && !value_type_.Allows(jinja::Kind::kString)) {
    // A string could have gone on, but a literal shows its own end.
    absl::string_view rest = held_;
    if (ConsumeLiteral(rest) && Trim(rest).empty()) CloseValue();
  }
  if (state_ == State::kPairs ||
      (state_ == State::kElements && elements_->is_between_arguments())) {
    arguments() += '}';
    has_complete_call_ |= has_pairs_;
    Enter(State::kTrailer);
  } else if (state_ == State::kArguments) {
    CloseArguments();
  }
}

void CallParser::OnEnvelopeEnd(absl::string_view unit) {
  if (BreaksJson(unit)) {
    Release();
    return Enter(State::kTrailer, unit);
  }
  absl::StrAppend(&held_, unit);
  json_.Scan(unit);
  if (json_.depth() > 0) return;
  jinja::Arena arena;
  if (Parse("{\"\":0" + held_, arena).is_dict()) DropHeld();
  Release();
  Enter(State::kTrailer);
}

void CallParser::OpenPairs(absl::string_view name, absl::string_view unit) {
  Announce(name);
  arguments() += '{';
  if (markers_.tags.values_are_elements) {
    elements_.emplace(markers_.token, tools_.ParametersOf(name_).schema);
    return Enter(State::kElements, unit);
  }
  delimiter_.BeginCall(tools_.ParametersOf(name_));
  Enter(State::kPairs, unit);
}

void CallParser::OnPairs(absl::string_view unit) {
  if (Trim(unit).empty()) return;
  if (unit != markers_.open_key) {
    arguments() += '}';
    has_complete_call_ |= Closes(unit);
    return Enter(State::kTrailer, unit);
  }
  held_ = std::string(unit);
  part_start_ = held_.size();
  Enter(State::kKey);
}

void CallParser::OnKey(absl::string_view unit) {
  if (BreaksValue(unit)) {
    arguments() += '}';
    Release();
    return Dispatch(unit);
  }
  if (unit !=
      (markers_.tags.names_in_tags ? markers_.tags.end : markers_.open_value))
    return absl::StrAppend(&held_, unit);
  const absl::string_view tag =
      Trim(absl::StripSuffix(Trim(part()), markers_.close_key));
  const std::string key = markers_.tags.KeyIn(tag);
  const ArgumentType stated = markers_.tags.TypeIn(tag);
  // What the model states only chooses among the schema's types.
  value_type_ = tools_.ParametersOf(name_).TypeOf(key);
  if ((value_type_ & stated) != ArgumentType::Nothing())
    value_type_ = value_type_ & stated;
  delimiter_.BeginValue(key, value_type_);
  arguments() += std::exchange(has_pairs_, true) ? ", \"" : "\"";
  AppendJsonEscaped(key, arguments());
  arguments() += value_type_.is_only_string() ? "\": \"" : "\": ";
  DropHeld();
  at_value_start_ = true;
  Enter(State::kValue);
}

void CallParser::OnValue(absl::string_view unit) {
  if (tokens_end_values_ && BreaksValue(unit)) {
    CloseValue();
    if (unit != markers_.close_value) Dispatch(unit);
    return;
  }
  if (value_type_.is_only_string()) return AppendJsonEscaped(unit, arguments());
  absl::StrAppend(&held_, unit);
}

void CallParser::CloseValue() {
  arguments() += value_type_.is_only_string()
                     ? "\""
                     : value_type_.ToJson(held_, markers_.tags.python_words);
  DropHeld();
  Enter(State::kPairs);
}

void CallParser::OnElements(absl::string_view unit) {
  const bool ends =
      Closes(unit) ? !elements_->IsClosedBy(unit) : unit == markers_.open[1];
  if (!ends && elements_->Takes(unit)) {
    arguments() += elements_->Push(unit);
    has_pairs_ |= elements_->in_value();
    return;
  }
  // Stray text within an argument leaves it open, to show that it is not whole.
  arguments() += ends || elements_->is_between_arguments() ? elements_->Close()
                                                           : elements_->Flush();
  has_complete_call_ |= Closes(unit);
  Enter(State::kTrailer, unit);
}

void CallParser::OnTrailer(absl::string_view unit) {
  if (Trim(unit).empty()) return absl::StrAppend(&space_, unit);
  if (Closes(unit) ||
      (!is_closed_ && absl::StrContains(markers_.punctuation, unit))) {
    is_closed_ |= Closes(unit);
    space_.clear();
    return;
  }
  if (!has_content_) space_.clear();
  if (unit == "{" && has_envelope_ && !is_closed_) return OpenEnvelope();
  Enter(State::kContent, unit);
}

bool CallParser::Opens(absl::string_view unit) const {
  return unit == markers_.open[0] || unit == markers_.open[1];
}

bool CallParser::Closes(absl::string_view unit) const {
  return unit == markers_.close[0] || unit == markers_.close[1];
}

bool CallParser::BreaksValue(absl::string_view unit) const {
  return Opens(unit) || Closes(unit) || unit == markers_.open_key ||
         unit == markers_.close_value;
}

bool CallParser::BreaksJson(absl::string_view unit) const {
  return !json_.in_string && (Opens(unit) || Closes(unit));
}

bool CallParser::IsName(absl::string_view name) const {
  if (tools_.Has(name)) return true;
  // Without a marker, only the name tells a call from an answer. With one, a
  // call to an unknown tool is the client's to answer, unless prose has it.
  if (in_sentence_ || format_ == ToolCallFormat::kGlm4 ||
      (format_ == ToolCallFormat::kLlama3 && part_start_ == 0))
    return false;
  return !name.empty() && std::all_of(name.begin(), name.end(), [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("_-.:/", c);
  });
}

void CallParser::Enter(State state, absl::string_view unit) {
  state_ = state;
  if (state == State::kTrailer) json_ = {};
  if (!unit.empty()) Dispatch(unit);
}

void CallParser::DropHeld() {
  held_.clear();
  part_start_ = 0;
}

void CallParser::Release() {
  AddContent(held_);
  DropHeld();
  json_ = {};
  state_ = State::kContent;
}

void CallParser::AddContent(absl::string_view text) {
  for (const char c : text) {
    if (c == '`') {
      ++backticks_;
      continue;
    }
    const int run = std::exchange(backticks_, 0);
    if (c == '\n' || run == code_span_) {
      code_span_ = 0;
      quotes_call_ = false;
    } else if (code_span_ == 0) {
      code_span_ = run;
    }
  }
  const absl::string_view solid = absl::StripTrailingAsciiWhitespace(text);
  if (!solid.empty()) {
    absl::StrAppend(&delta_.content, std::exchange(space_, ""), solid);
    has_content_ = true;
  }
  absl::StrAppend(&space_, text.substr(solid.size()));
}

void CallParser::Announce(absl::string_view name) {
  name_ = std::string(name);  // First, since `name` may point into `held_`.
  const uint64_t seed = Mix64(Mix64(id_seed_) + calls_);
  delta_.tool_calls.push_back(
      {.index = calls_,
       .id = format_ == ToolCallFormat::kKimi
                 ? NumberedCallId(name_, earlier_calls_ + calls_)
                 : MakeCallId(seed, format_ == ToolCallFormat::kMistral),
       .name = name_});
  ++calls_;
  DropHeld();
  space_.clear();
  json_arguments_.clear();
  gemma_ = GemmaArguments(tokens_end_values_);
  is_closed_ = has_pairs_ = false;
}

std::string& CallParser::arguments() {
  if (delta_.tool_calls.empty())
    delta_.tool_calls.push_back({.index = calls_ - 1});
  return delta_.tool_calls.back().arguments;
}

}  // namespace anyshard::chat
