#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_REASONING_PARSER_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_REASONING_PARSER_H_

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "coordinator/text/chat/call_parser.h"
#include "coordinator/text/chat/markers.h"
#include "coordinator/text/chat/output_parser.h"

namespace anyshard::chat {

// Reads a turn that may begin with reasoning between two markers, and in some
// formats return to it. It is fed units, as CallParser is.
class ReasoningParser {
 public:
  // What the model goes on from.
  struct Start {
    absl::string_view prompt;
    absl::string_view open_message;  // The text that it is to continue, if any.
    bool in_heading = false;  // A newline would only end the message's heading.
  };

  // `calls` gets all that follows the reasoning.
  ReasoningParser(CallParser calls, ReasoningFormat format, const Start& start);

  void Push(absl::string_view unit);
  OutputDelta Take();
  OutputDelta Finish(bool cut_off);

  CallParser& calls() { return calls_; }
  const CallParser& calls() const { return calls_; }
  bool in_argument() const;

 private:
  enum class State {
    kStart,
    kReasoningStart,
    kReasoning,
    kAnswerStart,
    kAnswer
  };

  static OutputDelta Parse(CallParser& parser,
                           std::span<const std::string> units, bool cut_off);
  // Whether `unit` only frames the answer or the message.
  bool IsFrame(absl::string_view unit) const;
  void OnAnswer(absl::string_view unit);
  void OnReasoning(absl::string_view unit);
  // What looked like a call is reasoning after all. If `may_close`, a closing
  // marker that seemed to be in one of its values ends the reasoning.
  void DropReasoningCalls(bool may_close);
  // Whether the model went from reasoning to calls without the closing marker.
  bool EndsInCalls(bool cut_off);
  // There is no reasoning, so the white space ahead belongs to the answer.
  void BeginAnswer();

  const ReasoningMarkers think_;
  CallParser calls_;
  const CallParser unused_calls_;
  // Looks for calls within the reasoning, and is new for each stretch of that.
  std::optional<CallParser> reasoning_calls_;
  std::vector<std::string> held_;  // Its units, from where a call may begin.
  bool may_think_again_;
  bool in_heading_;
  State state_ = State::kStart;
  State after_reasoning_ = State::kAnswerStart;
  bool has_reasoning_ = false;
  std::string space_;  // Dropped if a reasoning marker comes next.
  std::string reasoning_;
};

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_REASONING_PARSER_H_
