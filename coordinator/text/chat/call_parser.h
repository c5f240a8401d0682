#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_CALL_PARSER_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_CALL_PARSER_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "coordinator/text/chat/element_arguments.h"
#include "coordinator/text/chat/gemma_arguments.h"
#include "coordinator/text/chat/json_scanner.h"
#include "coordinator/text/chat/markers.h"
#include "coordinator/text/chat/output_parser.h"
#include "coordinator/text/chat/tool_set.h"
#include "coordinator/text/chat/value_delimiter.h"

namespace anyshard::chat {

// The part of OutputParser that tells tool calls from content. It is fed units:
// each a whole marker or one character, and never empty.
class CallParser {
 public:
  // `earlier_calls` are those that the conversation has had.
  // `tokens_end_values` says that a marker which a value only spells comes as
  // characters, so that any other is meant.
  CallParser(ToolCallFormat format, ToolSet tools, int earlier_calls,
             bool tokens_end_values);

  void SeedIds(uint64_t seed) { id_seed_ = seed; }

  void Push(absl::string_view unit);
  void Finish(bool cut_off);

  // Where the caller finds the calls itself, as it does in Harmony: whether it
  // may open one to `name`. Its JSON arguments are then pushed.
  bool TakesCallTo(absl::string_view name) const;
  void OpenCall(absl::string_view name);
  // Completes a call of which only the closing tags and brackets are missing.
  void CloseCall();

  // What has been decided since the last call.
  OutputDelta Take();

  const ToolSet& tools() const { return tools_; }
  bool has_calls() const { return calls_ > 0; }
  bool has_complete_call() const { return has_complete_call_; }
  // After Finish: whether the last call's arguments were left open.
  bool ended_in_call() const { return ended_in_call_; }
  bool Closes(absl::string_view unit) const;
  // Whether all the text so far is content.
  bool is_idle() const { return state_ == State::kContent && calls_ == 0; }
  // Whether the next unit will be part of an argument's value, and whether it
  // may yet turn out to be.
  bool in_value() const;
  bool may_be_in_value() const;

 private:
  enum class State {
    kContent,
    kHead,         // From a call's opening to its arguments or its envelope.
    kNamed,        // After a head that may be only a mention.
    kEnvelope,     // In {"name": ..., "arguments": ...}, nothing announced.
    kArguments,    // In the JSON arguments of an announced call.
    kEnvelopeEnd,  // In what follows them in the envelope.
    kPairs,        // Between the arguments of a call that lists them apart.
    kKey,
    kValue,
    kElements,  // In the arguments of a call that nests them.
    kTrailer,   // After a call.
  };

  void Step(absl::string_view unit);
  // Passes on as much of `ahead_` as can be judged.
  void Drain();
  void Dispatch(absl::string_view unit);
  void OnContent(absl::string_view unit);
  void OnHead(absl::string_view unit);
  void OnNamed(absl::string_view unit);
  void OnEnvelope(absl::string_view unit);
  void OnArguments(absl::string_view unit);
  void OnEnvelopeEnd(absl::string_view unit);
  void OnPairs(absl::string_view unit);
  void OnKey(absl::string_view unit);
  void OnValue(absl::string_view unit);
  void OnElements(absl::string_view unit);
  void OnTrailer(absl::string_view unit);

  bool Opens(absl::string_view unit) const;
  bool BreaksValue(absl::string_view unit) const;
  bool BreaksJson(absl::string_view unit) const;
  bool IsName(absl::string_view name) const;
  bool FitsGlm4Head(absl::string_view unit) const;
  absl::string_view part() const {
    return absl::string_view(held_).substr(part_start_);
  }

  // Enters `state`, with `unit`, if any, as the first thing that it sees.
  void Enter(State state, absl::string_view unit = "");
  void OpenEnvelope();
  void CloseEnvelope();
  void AddJson(absl::string_view json);
  void CloseArguments();
  void OpenPairs(absl::string_view name, absl::string_view unit);
  void CloseValue();
  void DropHeld();
  // Gives up on what is held, which becomes content.
  void Release();
  void AddContent(absl::string_view text);
  void Announce(absl::string_view name);
  std::string& arguments();

  const ToolCallFormat format_;
  const CallMarkers markers_;
  const std::vector<absl::string_view> all_markers_;
  const ToolSet tools_;
  const int earlier_calls_;
  const bool tokens_end_values_;
  ValueDelimiter delimiter_;

  State state_ = State::kContent;
  OutputDelta delta_;
  uint64_t id_seed_ = 0;
  int calls_ = 0;
  bool has_complete_call_ = false;
  bool has_content_ = false;
  bool ended_in_call_ = false;
  bool at_line_start_ = true;
  int backticks_ = 0;  // At the end of the content.
  int code_span_ = 0;  // How many opened a span before those, in this line.
  bool quotes_call_ = false;  // That span began with an opening marker.
  std::string space_;         // Content only if no call comes next.
  std::string ahead_;         // From where the current value may end.
  std::string held_;          // Text whose meaning is still open.
  size_t part_start_ = 0;     // Of the head, envelope or key within `held_`.

  // Of the current call.
  std::string name_;
  bool in_sentence_ = false;  // It began after a word and a space.
  bool is_closed_ = false;
  JsonScanner json_;
  std::string json_arguments_;
  GemmaArguments gemma_;
  std::optional<ElementArguments> elements_;
  bool has_envelope_ = false;
  size_t arguments_start_ = 0;  // Within `held_`, if they precede the name.
  size_t arguments_end_ = 0;
  bool has_pairs_ = false;
  ArgumentType value_type_;
  bool at_value_start_ = false;
};

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_CALL_PARSER_H_
