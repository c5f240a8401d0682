// The strings with which models mark reasoning and calls, and how they lay them
// out. A string is empty if there is none.

#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_MARKERS_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_MARKERS_H_

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/string_view.h"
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

struct ReasoningMarkers {
  absl::string_view open;
  absl::string_view close;
  // The token that `open` begins with, if it has more than one.
  absl::string_view token;
  bool repeats = false;  // The model may think again after it has answered.
};

// How the formats that write each argument apart differ from GLM's.
struct TagLayout {
  // Whether a call has closed only once both of its tags have.
  bool nests() const { return names_in_tags && !shares_outer_tag; }
  // The name in a tag, without such quotes as the model has put around it.
  absl::string_view Unquoted(absl::string_view name) const;

  bool names_in_tags = false;     // Names and keys stand in tags that ">" ends.
  bool quotes_names = false;      // They are attributes of those tags.
  bool shares_outer_tag = false;  // One outer tag is around all the calls.
  bool values_on_lines = false;   // A newline is on each side of a value.
  bool python_words = false;      // A value may be True, False or None.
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
