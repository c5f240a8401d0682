#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_HARMONY_PARSER_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_HARMONY_PARSER_H_

#include <string>

#include "absl/strings/string_view.h"
#include "coordinator/text/chat/call_parser.h"
#include "coordinator/text/chat/output_parser.h"

namespace anyshard::chat {

// Reads a turn in Harmony, the format of gpt-oss. It is a series of messages,
// and the header of each says what its body is:
//
//   <|channel|>analysis<|message|>Reasoning.<|end|>
//   <|start|>assistant<|channel|>final<|message|>Content.<|return|>
//   <|start|>assistant<|channel|>commentary to=functions.f<|message|>{}<|call|>
//
// The recipient may also stand before the channel, and a content type after
// both. Commentary without a recipient is content. A marker that leads neither
// to a header nor to the end of the turn is only mentioned, and stays text.
//
// It is fed units, as CallParser is.
class HarmonyParser {
 public:
  // `calls` gets all but the reasoning, and that too unless `splits_reasoning`.
  HarmonyParser(CallParser calls, bool splits_reasoning,
                absl::string_view prompt);

  void Push(absl::string_view unit);
  OutputDelta Take();
  OutputDelta Finish(bool cut_off);

  CallParser& calls() { return calls_; }
  const CallParser& calls() const { return calls_; }
  bool in_argument() const { return calls_.may_be_in_value(); }

 private:
  enum class Body { kReasoning, kContent, kBeforeArguments, kArguments };
  struct Header;

  Header ReadHeader() const;
  void OnHeader(absl::string_view unit);
  void BeginBody(const Header& header);
  void OnBody(absl::string_view text);
  void EndBody();
  // What is held is no header after all, but more of the last body.
  void ReleaseHeader();

  CallParser calls_;
  const bool splits_reasoning_;
  bool in_header_ = true;
  bool in_first_header_ = true;  // The prompt has its start and its role.
  std::string header_;           // From the end of the last body.
  Body body_ = Body::kContent;
  std::string callee_;
  bool at_body_start_ = false;
  bool has_reasoning_ = false;
  bool has_content_ = false;
  std::string reasoning_;
};

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_HARMONY_PARSER_H_
