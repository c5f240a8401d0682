// The strings with which models mark reasoning and calls, and how they lay them
// out. A string is empty if there is none.

#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_MARKERS_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_MARKERS_H_

#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/string_view.h"
#include "coordinator/text/chat/argument_type.h"
#include "coordinator/text/chat/output_format.h"

namespace anyshard::chat {

namespace harmony {
inline constexpr absl::string_view kStart = "<|start|>";
inline constexpr absl::string_view kChannel = "<|channel|>";
inline constexpr absl::string_view kConstrain = "<|constrain|>";
inline constexpr absl::string_view kMessage = "<|message|>";
inline constexpr absl::string_view kEnd = "<|end|>";
inline constexpr absl::string_view kCall = "<|call|>";
inline constexpr absl::string_view kReturn = "<|return|>";
inline constexpr absl::string_view kMarkers[] = {
    kStart, kChannel, kConstrain, kMessage, kEnd, kCall, kReturn};
}  // namespace harmony

// Kimi K3 writes its turns as XML, with these tokens for "<", "</" and ">".
namespace xtml {
inline constexpr absl::string_view kOpen = "<|open|>";
inline constexpr absl::string_view kClose = "<|close|>";
inline constexpr absl::string_view kSep = "<|sep|>";
}  // namespace xtml

struct ReasoningMarkers {
  absl::string_view open;
  absl::string_view close;
  // The token that `open` begins with, if it has more than one.
  absl::string_view token;
  bool repeats = false;  // The model may think again after it has answered.
  // Kimi K3 has these around its content, even if that is empty. Its prompt
  // ends with the first if it is not to think. Calls follow the second.
  absl::string_view open_answer, close_answer;
  absl::string_view close_message;  // The last thing before the turn's end.
};

// How the formats that write each argument apart differ from GLM's.
struct TagLayout {
  // Whether a call has closed only once both of its tags have.
  bool nests() const { return names_in_tags && !shares_outer_tag; }

  // Each takes the text of a tag, between its opening marker and its end. The
  // names come without such quotes as the model has put around them.
  std::string NameIn(absl::string_view call_tag) const;
  std::string KeyIn(absl::string_view key_tag) const;
  ArgumentType TypeIn(absl::string_view key_tag) const;

  bool names_in_tags = false;  // Names and keys stand in tags that `end` ends.
  bool quotes_names = false;   // They are attributes of those tags.
  bool shares_outer_tag = false;  // One outer tag is around all the calls.
  bool values_on_lines = false;   // A newline is on each side of a value.
  bool python_words = false;      // A value may be True, False or None.
  bool escapes_names = false;     // In them, & is &amp; and " is &quot;.
  // A key is the bare name of its tag, and follows `close_value` too. An object
  // has such a tag for each entry, and an array one named "item" for each item.
  bool values_are_elements = false;
  absl::string_view end = ">";

  // A second attribute, in quotes. After a name, it counts the calls from 1.
  absl::string_view index_attribute;
  // After a key, it is `string_type` if the value is a string. Any other value
  // is JSON, for which DSML says "false", and XTML the name of its type.
  absl::string_view type_attribute, string_type;
};

struct CallMarkers {
  std::vector<absl::string_view> All() const;

  std::array<absl::string_view, 2> open;
  std::array<absl::string_view, 2> close;
  absl::string_view before_id;
  absl::string_view before_arguments;
  absl::string_view new_message;
  // For formats that write each argument apart.
  absl::string_view open_key, close_key, open_value, close_value;
  absl::string_view token;  // One that occurs within the others or a value.
  // No marker, but the characters that may trail a call.
  absl::string_view punctuation;
  TagLayout tags;
};

ReasoningMarkers MarkersOf(ReasoningFormat format);
CallMarkers MarkersOf(ToolCallFormat format);

bool IsHarmony(OutputFormat format);

// The markers that the parsers of `format` take as units.
std::vector<absl::string_view> UnitMarkers(OutputFormat format);

// Those of them that their models write as tokens, and spell out only when they
// quote them. Other models may well write <tool_call> in pieces, and mean it.
std::vector<absl::string_view> TokenMarkers(OutputFormat format);

// The size of the marker or character that starts `text`, which is not empty.
// 0 if that depends on text yet to come, of which there is none if `last`.
size_t UnitSize(std::span<const absl::string_view> markers,
                absl::string_view text, bool last);

// Passes on the units of `text` as far as they are known, and returns their
// size.
size_t ForEachUnit(std::span<const absl::string_view> markers,
                   absl::string_view text, bool last,
                   absl::FunctionRef<void(absl::string_view)> take);

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_MARKERS_H_
