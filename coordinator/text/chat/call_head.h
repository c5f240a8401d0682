#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_CALL_HEAD_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_CALL_HEAD_H_

#include "absl/strings/string_view.h"
#include "coordinator/text/chat/output_format.h"

namespace anyshard::chat {

// The tool's name in `text`, which is all between a call's opening marker and
// the brace of its arguments. Empty if `format` writes no such text.
absl::string_view NameBeforeJson(ToolCallFormat format, absl::string_view text);

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_CALL_HEAD_H_
