#include "coordinator/text/chat/output_parser.h"

#include <algorithm>
#include <deque>
#include <functional>
#include <utility>
#include <variant>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "coordinator/text/chat/call_parser.h"
#include "coordinator/text/chat/conversation.h"
#include "coordinator/text/chat/harmony_parser.h"
#include "coordinator/text/chat/markers.h"
#include "coordinator/text/chat/reasoning_parser.h"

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

int CountCalls(Value messages) {
  if (!messages.is_list()) return 0;
  int count = 0;
  for (const Value message : messages.items()) {
    const Value calls = message["tool_calls"];
    if (calls.is_list()) count += static_cast<int>(calls.size());
  }
  return count;
}

}  // namespace

// Cuts the text into markers and characters, which makes all that follows blind
// to how it arrived.
struct OutputParser::Impl {
  using Turn = std::variant<ReasoningParser, HarmonyParser>;

  void Feed(bool last) {
    const auto push = [&](absl::string_view unit) {
      std::visit([&](auto& parser) { parser.Push(unit); }, turn);
    };
    const auto take = [&](absl::string_view unit) {
      if (IsOnlySpelled(unit)) {
        ForEachUnit({}, unit, /*last=*/true, push);
      } else {
        push(unit);
      }
      offset += unit.size();
      while (!token_offsets.empty() && token_offsets.front() < offset)
        token_offsets.pop_front();
    };
    pending.erase(0, ForEachUnit(markers, pending, last, take));
  }

  // A marker may go on after its token, as Gemma's <|channel>thought does.
  bool IsOnlySpelled(absl::string_view unit) const {
    if (!token_offsets.empty() && token_offsets.front() == offset) return false;
    return std::any_of(tokens.begin(), tokens.end(), [&](auto token) {
      return absl::StartsWith(unit, token);
    });
  }

  const CallParser& calls() const {
    return *std::visit([](auto& parser) { return &parser.calls(); }, turn);
  }

  OutputFormat format;
  Turn turn;
  std::vector<absl::string_view> tokens;  // Markers that count only as tokens.
  std::vector<absl::string_view> markers = UnitMarkers(format);
  std::string pending;  // The start of a marker or of a character.
  size_t offset = 0;    // Of the next unit.
  std::deque<size_t> token_offsets;
  std::shared_ptr<const jinja::Arena> schemas;  // If a parser reads them later.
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

OutputParser::OutputParser(
    OutputFormat format, const Conversation& conversation,
    absl::string_view prompt,
    absl::FunctionRef<bool(absl::string_view)> is_token) {
  // GLM-4 starts a message with a line for a tool's name, empty in an answer.
  const bool in_heading =
      format.tool_calls == ToolCallFormat::kGlm4 &&
      absl::EndsWith(prompt, MarkersOf(format.tool_calls).new_message);
  ToolSet tools(conversation.tools);
  const bool may_call = !tools.empty() && conversation.may_call_tools;
  std::vector<absl::string_view> tokens = TokenMarkers(format);
  std::erase_if(tokens, std::not_fn(is_token));
  const CallMarkers markers = MarkersOf(format.tool_calls);
  CallParser calls(may_call ? format.tool_calls : ToolCallFormat::kNone,
                   std::move(tools), CountCalls(conversation.messages),
                   std::ranges::count(tokens, markers.token) > 0);
  // Harmony's headers have to be read, whatever becomes of its messages.
  if (IsHarmony(format)) {
    impl_ = std::make_unique<Impl>(
        Impl{format,
             HarmonyParser(std::move(calls),
                           format.reasoning != ReasoningFormat::kNone, prompt),
             std::move(tokens)});
    return;
  }
  if (!may_call) format.tool_calls = ToolCallFormat::kNone;
  impl_ = std::make_unique<Impl>(
      Impl{format,
           ReasoningParser(std::move(calls), format.reasoning,
                           {.prompt = prompt,
                            .open_message = OpenMessage(conversation),
                            .in_heading = in_heading}),
           std::move(tokens)});
  if (may_call && markers.tags.values_are_elements)
    impl_->schemas = conversation.arena;
}

OutputParser::OutputParser(const OutputParser& other)
    : impl_(std::make_unique<Impl>(*other.impl_)) {}
OutputParser::OutputParser(OutputParser&&) noexcept = default;
OutputParser& OutputParser::operator=(OutputParser&&) noexcept = default;
OutputParser::~OutputParser() = default;

void OutputParser::SeedIds(uint64_t seed) {
  std::visit([&](auto& parser) { parser.calls().SeedIds(seed); }, impl_->turn);
}

void OutputParser::ExpectToken(size_t offset) {
  impl_->token_offsets.push_back(offset);
}

OutputDelta OutputParser::Push(absl::string_view text) {
  absl::StrAppend(&impl_->pending, text);
  impl_->Feed(/*last=*/false);
  return std::visit([](auto& parser) { return parser.Take(); }, impl_->turn);
}

OutputDelta OutputParser::Finish(bool cut_off) {
  impl_->Feed(/*last=*/true);
  return std::visit([&](auto& parser) { return parser.Finish(cut_off); },
                    impl_->turn);
}

bool OutputParser::in_argument() const {
  return std::visit([](auto& parser) { return parser.in_argument(); },
                    impl_->turn);
}

bool OutputParser::has_tool_calls() const { return impl_->calls().has_calls(); }

bool OutputParser::ended_in_call() const {
  return impl_->calls().ended_in_call();
}

bool OutputParser::ClosesCall(absl::string_view text) const {
  text = absl::StripAsciiWhitespace(text);
  return !text.empty() && impl_->calls().Closes(text);
}

std::vector<std::string> OutputParser::markers() const {
  return OutputMarkers(impl_->format);
}

}  // namespace anyshard::chat
