// The strings with which models mark reasoning and calls. Empty if there is
// none.

#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_MARKERS_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_MARKERS_H_

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "absl/strings/string_view.h"
#include "coordinator/text/chat/output_format.h"

namespace anyshard::chat {

struct ReasoningMarkers {
  absl::string_view open;
  absl::string_view close;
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
  absl::string_view token;  // A token that the others have within them.
  // No marker, but the characters that may trail a call.
  absl::string_view punctuation;
};

ReasoningMarkers MarkersOf(ReasoningFormat format);
CallMarkers MarkersOf(ToolCallFormat format);

// The size of the marker or character that starts `text`, which is not empty.
// 0 if that depends on text yet to come, of which there is none if `last`.
size_t UnitSize(std::span<const absl::string_view> markers,
                absl::string_view text, bool last);

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_MARKERS_H_
