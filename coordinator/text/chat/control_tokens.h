// Keeps the text of users and tools from becoming control tokens, even where
// the assistant has quoted it.
//
// Before a chat is rendered, a mark is put inside each spelling of a control
// token in such text. The mark is a random number, which passes unchanged
// through whatever a template does to escape or trim, and which no client can
// know. Tokenizer::Encode finds no added token across it, and then drops it.

#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_CONTROL_TOKENS_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_CONTROL_TOKENS_H_

#include <bitset>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "coordinator/text/chat/markers.h"
#include "coordinator/text/chat/output_format.h"
#include "coordinator/text/jinja/value.h"

namespace anyshard::text {
class Tokenizer;
}

namespace anyshard::chat {

// Immutable, and so thread-safe.
class ControlTokens {
 public:
  // They are the special tokens, and those other added tokens that are spelled
  // like <|this|> or are tags of the templates or of `format`, which is the
  // one that replies are parsed in. `tokenizer` must outlive this.
  ControlTokens(const text::Tokenizer& tokenizer,
                const std::vector<absl::string_view>& template_sources,
                OutputFormat format);

  static std::string NewMark();

  // `value` with marks in all its strings and keys. InvalidArgument at the
  // limits of a rendering.
  absl::StatusOr<jinja::Value> Mark(jinja::Value value, absl::string_view mark,
                                    jinja::Arena& arena) const;

  // The same for tools, around whose keys Qwen3-Coder's template puts angle
  // brackets.
  absl::StatusOr<jinja::Value> MarkTools(jinja::Value tools,
                                         absl::string_view mark,
                                         jinja::Arena& arena) const;

  struct AnswerPlace {
    bool may_call = false;  // The request has tools, and may call them.
    bool is_open = false;   // The model is to continue this message.
  };

  // The same for a prepared message of the assistant's. The model's own tokens
  // are parsed or hidden before a reply is returned, so those that it spells
  // are quotations. Its content keeps only these markers of the template's:
  //   - those around reasoning that the client has put back at its start;
  //   - those that reach a client as they are, since nothing parses them;
  //   - all of them in an open message, which the client has begun itself.
  absl::StatusOr<jinja::Value> MarkAnswer(jinja::Value message,
                                          AnswerPlace place,
                                          absl::string_view mark,
                                          jinja::Arena& arena) const;

 private:
  using Markers = std::vector<absl::string_view>;

  Markers UnparsedMarkers(OutputFormat taught, OutputFormat parsed) const;
  absl::StatusOr<jinja::Value> MarkAnswerText(absl::string_view text,
                                              const Markers& kept,
                                              bool may_have_reasoning,
                                              absl::string_view mark,
                                              jinja::Arena& arena) const;
  absl::StatusOr<jinja::Value> MarkAll(jinja::Value value, bool keys_are_tags,
                                       absl::string_view mark,
                                       jinja::Arena& arena) const;
  jinja::Value MarkTagName(jinja::Value key, absl::string_view mark,
                           jinja::Arena& arena) const;
  absl::StatusOr<jinja::Value> MarkText(absl::string_view text,
                                        absl::string_view mark,
                                        jinja::Arena& arena) const;
  bool BeginsToken(absl::string_view text) const;
  bool HasTokenOnceNormalized(absl::string_view text) const;

  const text::Tokenizer& tokenizer_;
  std::vector<std::string> spellings_;  // Sorted, and none begins another.
  std::bitset<256> first_bytes_;
  std::vector<int32_t> ids_;  // Sorted.
  ReasoningMarkers think_;
  Markers all_markers_, unparsed_with_tools_, unparsed_without_tools_;
};

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_CONTROL_TOKENS_H_
