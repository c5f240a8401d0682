#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_OUTPUT_PARSER_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_OUTPUT_PARSER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/string_view.h"
#include "coordinator/text/chat/output_format.h"

namespace anyshard::chat {

struct Conversation;

struct ToolCallDelta {
  int index = 0;  // Counts the calls of one completion.
  // These two are set in the first delta of a call, and empty in later ones.
  std::string id;
  std::string name;
  std::string arguments;  // The next stretch of a JSON object's text.
};

struct OutputDelta {
  std::string reasoning;
  std::string content;
  std::vector<ToolCallDelta> tool_calls;  // At most one for each index.

  bool empty() const {
    return reasoning.empty() && content.empty() && tool_calls.empty();
  }

  // Joins a later delta to this one. All of them make the unstreamed message.
  void Append(const OutputDelta& later);
};

// Splits one completion into reasoning, content and tool calls as it arrives,
// in linear time. However the text is cut, the deltas join to the same result,
// and each is valid UTF-8 if the whole is.
//
// Markers are dropped, with the newlines around reasoning and the white space
// around calls. A call is announced once its name has been read and its
// arguments begin; text that goes wrong before then becomes content. Arguments
// are passed on as they come, so as with OpenAI they are not valid JSON if the
// model errs or is cut off. A call within reasoning counts only if it is
// complete and the reasoning is never closed.
//
// For use by one thread at a time.
class OutputParser {
 public:
  // `prompt` is what ChatTemplate::Render made of `conversation`; neither
  // need outlive this. Calls are looked for only if that has tools, and may
  // call them.
  //
  // In the formats of gpt-oss, Gemma 4, Kimi and MiniMax M3, a marker for which
  // `is_token` holds counts only where ExpectToken has put it. Anywhere else
  // the model has spelled it out, as users' text does, and so only quotes it.
  OutputParser(
      OutputFormat format, const Conversation& conversation,
      absl::string_view prompt,
      absl::FunctionRef<bool(absl::string_view marker)> is_token =
          [](absl::string_view) { return false; });
  // Cheap, however large the request was. The copy goes on by itself.
  OutputParser(const OutputParser& other);
  OutputParser(OutputParser&&) noexcept;
  OutputParser& operator=(OutputParser&&) noexcept;
  ~OutputParser();

  // The ids of calls are a function of this seed and their index. Kimi's do not
  // depend on it, and go on counting from the calls of the conversation.
  void SeedIds(uint64_t seed);

  // Says that a marker's own token begins `offset` bytes into the completion.
  // Offsets ascend, and each comes before its text is pushed.
  void ExpectToken(size_t offset);

  // Returns what `text` decides, which may be nothing.
  OutputDelta Push(absl::string_view text);

  // Ends the text, and returns what was held back. `cut_off` says that the
  // model had not ended its turn, so that an open call may lack arguments.
  OutputDelta Finish(bool cut_off = false);

  // Whether the next text may be part of an argument's value.
  bool in_argument() const;

  // Whether any call has been announced, for the finish_reason "tool_calls".
  bool has_tool_calls() const;

  // After Finish: whether the last call's arguments were left open.
  bool ended_in_call() const;

  // Whether `text` is a call's closing marker, white space aside.
  bool ClosesCall(absl::string_view text) const;

  // Those of OutputMarkers that matter to this request.
  std::vector<std::string> markers() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_OUTPUT_PARSER_H_
