#include "coordinator/text/chat/reasoning_parser.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace anyshard::chat {

ReasoningParser::ReasoningParser(CallParser calls, ReasoningFormat format,
                                 const Start& start)
    : think_(MarkersOf(format)),
      calls_(std::move(calls)),
      unused_calls_(calls_),
      reasoning_calls_(calls_),
      may_think_again_(think_.repeats),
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
  if (IsFrame(unit) && !in_argument()) {
    if (unit != think_.open_answer) return;
    // The model may go on to its answer without closing the reasoning.
    if (state_ == State::kReasoning) DropReasoningCalls(/*may_close=*/false);
    state_ = State::kAnswer;
    return;
  }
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
      break;
    case State::kAnswer:
      break;
  }
  OnAnswer(unit);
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
    OutputDelta calls = Parse(calls_, held_, cut_off);
    if (!calls.content.empty()) delta.reasoning += space_ + calls.content;
    delta.Append({.tool_calls = std::move(calls.tool_calls)});
    return delta;
  }
  may_think_again_ = false;  // Or what is let go here could be held again.
  DropReasoningCalls(/*may_close=*/true);
  calls_.Finish(cut_off);
  return Take();
}

bool ReasoningParser::in_argument() const {
  return (state_ == State::kReasoning ? *reasoning_calls_ : calls_)
      .may_be_in_value();
}

bool ReasoningParser::IsFrame(absl::string_view unit) const {
  return unit == think_.open_answer || unit == think_.close_answer ||
         unit == think_.close_message;
}

OutputDelta ReasoningParser::Parse(CallParser& parser,
                                   std::span<const std::string> units,
                                   bool cut_off) {
  for (const std::string& unit : units) parser.Push(unit);
  parser.Finish(cut_off);
  return parser.Take();
}

void ReasoningParser::OnAnswer(absl::string_view unit) {
  if (may_think_again_ && unit == think_.open && !calls_.in_value()) {
    after_reasoning_ = std::exchange(state_, State::kReasoningStart);
    reasoning_calls_.emplace(unused_calls_);
    space_ = has_reasoning_ ? "\n" : "";
    return;
  }
  state_ = State::kAnswer;
  calls_.Push(unit);
}

void ReasoningParser::OnReasoning(absl::string_view unit) {
  if (unit == think_.close && !reasoning_calls_->in_value()) {
    DropReasoningCalls(/*may_close=*/false);
    state_ = after_reasoning_;
    return;
  }
  held_.emplace_back(unit);
  reasoning_calls_->Push(unit);
  if (reasoning_calls_->is_idle()) DropReasoningCalls(/*may_close=*/true);
}

void ReasoningParser::DropReasoningCalls(bool may_close) {
  reasoning_calls_->Take();
  bool is_closed = false;
  for (const std::string& unit : std::exchange(held_, {})) {
    if (is_closed) {
      Push(unit);
    } else if (unit == "\n") {
      space_ += '\n';
    } else if (may_close && unit == think_.close) {
      is_closed = true;
      state_ = after_reasoning_;
    } else {
      absl::StrAppend(&reasoning_, std::exchange(space_, ""), unit);
      has_reasoning_ = true;
    }
  }
}

bool ReasoningParser::EndsInCalls(bool cut_off) {
  reasoning_calls_->Finish(cut_off);
  if (!reasoning_calls_->has_complete_call()) return false;
  const auto close = std::find(held_.begin(), held_.end(), think_.close);
  if (!cut_off && close == held_.end()) return true;
  if (!reasoning_calls_->Take().content.empty()) return false;
  if (close == held_.end()) return true;
  // That marker was real if the answer after it has calls of its own.
  CallParser answer = unused_calls_;
  Parse(answer, {close, held_.end()}, cut_off);
  return !answer.has_calls();
}

void ReasoningParser::BeginAnswer() {
  state_ = State::kAnswer;
  for (const char& c : space_) calls_.Push({&c, 1});
}

}  // namespace anyshard::chat
