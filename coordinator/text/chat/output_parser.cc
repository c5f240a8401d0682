#include "coordinator/text/chat/output_parser.h"

#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "coordinator/text/chat/call_parser.h"
#include "coordinator/text/chat/conversation.h"
#include "coordinator/text/chat/markers.h"

namespace anyshard::chat {
namespace {

using jinja::Value;

// The text of the message that the model is to continue, if any.
std::string OpenMessage(const Conversation& conversation) {
  const Value messages = conversation.messages;
  if (!conversation.continue_final_message || !messages.is_list() ||
      messages.size() == 0)
    return "";
  const Value content = messages.items().back()["content"];
  std::string text;
  for (const Value part :
       content.is_list() ? content.items() : Value::Items(&content, 1)) {
    const Value piece = part.is_dict() ? part["text"] : part;
    if (piece.is_string()) absl::StrAppend(&text, piece.text());
  }
  return text;
}

}  // namespace

// Cuts the text into markers and characters, which makes all that follows blind
// to how it arrived, and takes out the reasoning.
class OutputParser::Impl {
 public:
  Impl(OutputFormat format, ToolSet tools, absl::string_view prompt,
       absl::string_view open_message, bool in_heading)
      : format_(format),
        markers_(MarkersOf(format.tool_calls).All()),
        think_(MarkersOf(format.reasoning)),
        calls_(format.tool_calls, std::move(tools)),
        reasoning_calls_(calls_),
        in_heading_(in_heading) {
    if (!think_.open.empty())
      markers_.insert(markers_.end(), {think_.open, think_.close});
    if (format.reasoning == ReasoningFormat::kNone) {
      state_ = State::kAnswer;
    } else if (absl::EndsWith(absl::StripTrailingAsciiWhitespace(prompt),
                              think_.open)) {
      state_ = State::kReasoningStart;
    } else if (!open_message.empty()) {
      const bool is_thinking =
          absl::StartsWith(absl::StripLeadingAsciiWhitespace(open_message),
                           think_.open) &&
          !absl::StrContains(open_message, think_.close);
      state_ = is_thinking ? State::kReasoning : State::kAnswer;
    }
  }

  OutputDelta Push(absl::string_view text) {
    absl::StrAppend(&pending_, text);
    pending_.erase(0, Cut(pending_, /*last=*/false,
                          [this](absl::string_view unit) { Route(unit); }));
    return Take();
  }

  OutputDelta Finish(bool cut_off) {
    Cut(std::exchange(pending_, ""), /*last=*/true,
        [this](absl::string_view unit) { Route(unit); });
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

  void SeedIds(uint64_t seed) { calls_.SeedIds(seed); }
  const CallParser& calls() const { return calls_; }
  bool in_argument() const {
    return (state_ == State::kReasoning ? reasoning_calls_ : calls_)
        .may_be_in_value();
  }
  OutputFormat format() const { return format_; }

 private:
  enum class State {
    kStart,
    kReasoningStart,
    kReasoning,
    kAnswerStart,
    kAnswer
  };

  // Passes on the units of `text`, and returns their size.
  template <typename Sink>
  size_t Cut(absl::string_view text, bool last, Sink sink) const {
    size_t at = 0;
    while (at < text.size()) {
      const size_t size = UnitSize(markers_, text.substr(at), last);
      if (size == 0) break;
      sink(text.substr(at, size));
      at += size;
    }
    return at;
  }

  OutputDelta Parse(CallParser& parser, absl::string_view text,
                    bool cut_off) const {
    Cut(text, /*last=*/true,
        [&](absl::string_view unit) { parser.Push(unit); });
    parser.Finish(cut_off);
    return parser.Take();
  }

  OutputDelta Take() {
    OutputDelta delta = calls_.Take();
    delta.reasoning = std::exchange(reasoning_, "");
    return delta;
  }

  void Route(absl::string_view unit) {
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

  void OnReasoning(absl::string_view unit) {
    if (unit == think_.close && !reasoning_calls_.in_value()) {
      DropReasoningCalls(/*may_close=*/false);
      state_ = State::kAnswerStart;
      return;
    }
    absl::StrAppend(&reasoning_call_text_, unit);
    reasoning_calls_.Push(unit);
    if (reasoning_calls_.is_idle()) DropReasoningCalls(/*may_close=*/true);
  }

  // What looked like a call is reasoning after all. If `may_close`, a closing
  // marker that seemed to be in one of its values ends the reasoning.
  void DropReasoningCalls(bool may_close) {
    reasoning_calls_.Take();
    Cut(std::exchange(reasoning_call_text_, ""), /*last=*/true,
        [&](absl::string_view unit) {
          if (state_ != State::kReasoning) {
            Route(unit);
          } else if (unit == "\n") {
            space_ += '\n';
          } else if (may_close && unit == think_.close) {
            state_ = State::kAnswerStart;
          } else {
            absl::StrAppend(&reasoning_, std::exchange(space_, ""), unit);
          }
        });
  }

  // Whether the model went from reasoning to calls without the closing marker.
  bool EndsInCalls(bool cut_off) {
    reasoning_calls_.Finish(cut_off);
    if (!reasoning_calls_.has_complete_call()) return false;
    const size_t close =
        absl::string_view(reasoning_call_text_).find(think_.close);
    if (!cut_off && close == reasoning_call_text_.npos) return true;
    if (!reasoning_calls_.Take().content.empty()) return false;
    if (close == reasoning_call_text_.npos) return true;
    // That marker was real if the answer after it has calls of its own.
    CallParser answer = calls_;
    Parse(answer, absl::string_view(reasoning_call_text_).substr(close),
          cut_off);
    return !answer.has_calls();
  }

  // There is no reasoning, so the white space ahead belongs to the answer.
  void BeginAnswer() {
    state_ = State::kAnswer;
    for (const char& c : space_) calls_.Push({&c, 1});
  }

  const OutputFormat format_;
  std::vector<absl::string_view> markers_;
  const ReasoningMarkers think_;
  CallParser calls_;
  CallParser reasoning_calls_;       // Looks for calls within the reasoning.
  std::string reasoning_call_text_;  // The reasoning from where one may begin.
  bool in_heading_;  // A newline would only end the heading of the message.
  State state_ = State::kStart;
  std::string pending_;  // The start of a marker or of a character.
  std::string space_;    // Dropped if a reasoning marker comes next.
  std::string reasoning_;
};

void OutputDelta::Append(const OutputDelta& later) {
  reasoning += later.reasoning;
  content += later.content;
  for (const ToolCallDelta& call : later.tool_calls) {
    if (tool_calls.empty() || tool_calls.back().index != call.index) {
      tool_calls.push_back(call);
    } else {
      tool_calls.back().arguments += call.arguments;
    }
  }
}

OutputParser::OutputParser(OutputFormat format,
                           const Conversation& conversation,
                           absl::string_view prompt) {
  // GLM-4 starts a message with a line for a tool's name, empty in an answer.
  const bool in_heading =
      format.tool_calls == ToolCallFormat::kGlm4 &&
      absl::EndsWith(prompt, MarkersOf(format.tool_calls).new_message);
  ToolSet tools(conversation.tools);
  if (tools.empty() || !conversation.may_call_tools)
    format.tool_calls = ToolCallFormat::kNone;
  impl_ = std::make_unique<Impl>(format, std::move(tools), prompt,
                                 OpenMessage(conversation), in_heading);
}

OutputParser::OutputParser(const OutputParser& other)
    : impl_(std::make_unique<Impl>(*other.impl_)) {}
OutputParser::OutputParser(OutputParser&&) noexcept = default;
OutputParser& OutputParser::operator=(OutputParser&&) noexcept = default;
OutputParser::~OutputParser() = default;

void OutputParser::SeedIds(uint64_t seed) { impl_->SeedIds(seed); }

OutputDelta OutputParser::Push(absl::string_view text) {
  return impl_->Push(text);
}

OutputDelta OutputParser::Finish(bool cut_off) {
  return impl_->Finish(cut_off);
}

bool OutputParser::in_argument() const { return impl_->in_argument(); }

bool OutputParser::has_tool_calls() const { return impl_->calls().has_calls(); }

bool OutputParser::ended_in_call() const {
  return impl_->calls().ended_in_call();
}

bool OutputParser::ClosesCall(absl::string_view text) const {
  text = absl::StripAsciiWhitespace(text);
  return !text.empty() && impl_->calls().Closes(text);
}

std::vector<std::string> OutputParser::markers() const {
  return OutputMarkers(impl_->format());
}

}  // namespace anyshard::chat
