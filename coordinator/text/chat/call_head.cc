#include "coordinator/text/chat/call_head.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "coordinator/text/chat/call_id.h"
#include "coordinator/text/chat/markers.h"

namespace anyshard::chat {

absl::string_view NameBeforeJson(ToolCallFormat format,
                                 absl::string_view text) {
  const CallMarkers markers = MarkersOf(format);
  absl::string_view head = absl::StripAsciiWhitespace(text);
  if (format == ToolCallFormat::kGlm4)
    return absl::StrContains(text, '\n') ? head : "";
  if (format == ToolCallFormat::kMistral) {
    // name[CALL_ID]id[ARGS], where the markers and the id may be missing.
    return absl::StripAsciiWhitespace(
        absl::StripSuffix(head.substr(0, head.find(markers.before_id)),
                          markers.before_arguments));
  }
  if (format == ToolCallFormat::kGemma4)
    return absl::ConsumePrefix(&head, "call:") ? head : "";
  if (format == ToolCallFormat::kKimi) {
    return absl::ConsumeSuffix(&head, markers.before_arguments)
               ? NameInCallId(absl::StripAsciiWhitespace(head))
               : "";
  }
  if (format != ToolCallFormat::kDeepSeek) return "";
  // V3.1 has "name<sep>", and V3 "function<sep>name\n```json".
  if (absl::ConsumeSuffix(&head, markers.before_arguments))
    return absl::StripAsciiWhitespace(head);
  if (!absl::ConsumePrefix(&head, "function") ||
      !absl::ConsumePrefix(&head, markers.before_arguments))
    return "";
  return absl::StripAsciiWhitespace(
      absl::StripSuffix(absl::StripSuffix(head, "```json"), "```"));
}

}  // namespace anyshard::chat
