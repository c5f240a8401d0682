#include "coordinator/text/chat/reasoning_parser.h"

#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace anyshard::chat {

ReasoningParser::ReasoningParser(CallParser calls, OutputFormat format,
                                 const Start& start)
    : markers_(UnitMarkers(format)),
      think_(MarkersOf(format.reasoning)),
      calls_(std::move(calls)),
      reasoning_calls_(calls_),
      in_heading_(start.in_heading) {
  if (think_.open.empty()) {
    state_ = State::kAnswer;
  } else if (absl::EndsWith(absl::StripTrailingAsciiWhitespace(start.prompt),
                            think_.open)) {
    state_ = State::kReasoningStart;
  } else if (!start.open_message.empty()) {
    const bool is_thinking =
        absl::StartsWith(absl::StripLeadingAsciiWhitespace(start.open_message),
                         think_.open) &&
        !absl::StrContains(start.open_message, think_.close);
    state_ = is_thinking ? State::kReasoning : State::kAnswer;
  }
}

void ReasoningParser::Push(absl::string_view unit) {
  if (std::exchange(in_heading_, false) && unit == "\n") return;
  switch (state_) {
    case State::kStart:
      if (absl::ascii_isspace(unit[0])) return absl::StrAppend(&space_, unit);
      if (unit != think_.open && unit != think_.close) {
        BeginAnswer();
        break;
      }
      space_.clear();
      state_ =
          unit == think_.open ? State::kReasoningStart : State::kAnswerStart;
      return;
    case State::kReasoningStart:
      if (unit == "\n" || unit == think_.open) return;
      state_ = State::kReasoning;
      [[fallthrough]];
    case State::kReasoning:
      return OnReasoning(unit);
    case State::kAnswerStart:
      if (unit == "\n") return;
      state_ = State::kAnswer;
      break;
    case State::kAnswer:
      break;
  }
  calls_.Push(unit);
}

OutputDelta ReasoningParser::Take() {
  OutputDelta delta = calls_.Take();
  delta.reasoning = std::exchange(reasoning_, "");
  return delta;
}

OutputDelta ReasoningParser::Finish(bool cut_off) {
  if (state_ == State::kStart) BeginAnswer();
  if (state_ == State::kReasoning && EndsInCalls(cut_off)) {
    OutputDelta delta = Take();
    OutputDelta calls = Parse(calls_, reasoning_call_text_, cut_off);
    if (!calls.content.empty()) delta.reasoning += space_ + calls.content;
    delta.tool_calls = std::move(calls.tool_calls);
    return delta;
  }
  DropReasoningCalls(/*may_close=*/true);
  calls_.Finish(cut_off);
  return Take();
}

bool ReasoningParser::in_argument() const {
  return (state_ == State::kReasoning ? reasoning_calls_ : calls_)
      .may_be_in_value();
}

OutputDelta ReasoningParser::Parse(CallParser& parser, absl::string_view text,
                                   bool cut_off) const {
  ForEachUnit(markers_, text, /*last=*/true,
              [&](absl::string_view unit) { parser.Push(unit); });
  parser.Finish(cut_off);
  return parser.Take();
}

void ReasoningParser::OnReasoning(absl::string_view unit) {
  if (unit == think_.close && !reasoning_calls_.in_value()) {
    DropReasoningCalls(/*may_close=*/false);
    state_ = State::kAnswerStart;
    return;
  }
  absl::StrAppend(&reasoning_call_text_, unit);
  reasoning_calls_.Push(unit);
  if (reasoning_calls_.is_idle()) DropReasoningCalls(/*may_close=*/true);
}

void ReasoningParser::DropReasoningCalls(bool may_close) {
  reasoning_calls_.Take();
  ForEachUnit(markers_, std::exchange(reasoning_call_text_, ""), /*last=*/true,
              [&](absl::string_view unit) {
                if (state_ != State::kReasoning) {
                  Push(unit);
                } else if (unit == "\n") {
                  space_ += '\n';
                } else if (may_close && unit == think_.close) {
                  state_ = State::kAnswerStart;
                } else {
                  absl::StrAppend(&reasoning_, std::exchange(space_, ""), unit);
                }
              });
}

bool ReasoningParser::EndsInCalls(bool cut_off) {
  reasoning_calls_.Finish(cut_off);
  if (!reasoning_calls_.has_complete_call()) return false;
  const size_t close =
      absl::string_view(reasoning_call_text_).find(think_.close);
  if (!cut_off && close == reasoning_call_text_.npos) return true;
  if (!reasoning_calls_.Take().content.empty()) return false;
  if (close == reasoning_call_text_.npos) return true;
  // That marker was real if the answer after it has calls of its own.
  CallParser answer = calls_;
  Parse(answer, absl::string_view(reasoning_call_text_).substr(close), cut_off);
  return !answer.has_calls();
}

void ReasoningParser::BeginAnswer() {
  state_ = State::kAnswer;
  for (const char& c : space_) calls_.Push({&c, 1});
}

}  // namespace anyshard::chat
