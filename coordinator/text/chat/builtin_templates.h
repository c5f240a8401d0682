#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_BUILTIN_TEMPLATES_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_BUILTIN_TEMPLATES_H_

#include <string>

#include "absl/strings/string_view.h"

namespace anyshard::chat {

// The chat template for a `model_type` whose checkpoints come without one.
// Otherwise empty.
std::string BuiltinTemplate(absl::string_view model_type);

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_BUILTIN_TEMPLATES_H_
