#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_GEMMA_ARGUMENTS_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_GEMMA_ARGUMENTS_H_

#include <string>

#include "absl/strings/string_view.h"

namespace anyshard::chat {

inline constexpr absl::string_view kGemmaQuote = R"(<|"|>)";

// Translates the arguments of one of Gemma 4's calls to JSON, as they arrive:
//
//   {city:<|"|>Oslo<|"|>,days:[1,2]}
//
// Keys in quotes, JSON's own strings and bare words are read too, and a comma
// may be missing.
class GemmaArguments {
 public:
  // Nothing is escaped in that notation. If `quotes_are_tokens`, a quote that a
  // string only spells comes as characters, so any other ends the string.
  // Otherwise one does only if a comma or the closing bracket follows.
  explicit GemmaArguments(bool quotes_are_tokens = false)
      : quotes_are_tokens_(quotes_are_tokens) {}

  // Takes the next marker or character, from the first brace to its partner.
  // Returns the JSON that this decides.
  std::string Push(absl::string_view unit);

  // Returns what was held back, if the text stops before that partner.
  std::string Flush();

 private:
  enum class State { kKey, kBeforeValue, kString, kLiteral, kAfterValue };

  void OnKey(absl::string_view unit);
  void OnBeforeValue(absl::string_view unit);
  void OnString(absl::string_view unit);
  void OnLiteral(absl::string_view unit);
  void OnAfterValue(absl::string_view unit);

  bool Closes(absl::string_view unit) const;
  void WriteComma();
  void WriteKey();
  void WriteLiteral();

  bool quotes_are_tokens_;
  State state_ = State::kBeforeValue;
  std::string closers_;  // One for each open bracket.
  std::string held_;     // A key, a literal, or a quote that may end a string.
  std::string json_;
  bool owes_comma_ = false;
  bool in_json_string_ = false;  // Within a literal.
  bool escaped_ = false;
};

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_GEMMA_ARGUMENTS_H_
