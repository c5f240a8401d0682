#include "coordinator/text/chat/json_scanner.h"

#include <utility>

namespace anyshard::chat {

void JsonScanner::Scan(absl::string_view text) {
  for (const char c : text) {
    if (std::exchange(escaped, false)) continue;
    if (c == '"') in_string = !in_string;
    if (in_string) {
      escaped = c == '\\';
    } else if (c == '{' || c == '[') {
      closers += c == '{' ? '}' : ']';
    } else if ((c == '}' || c == ']') && !closers.empty()) {
      closers.pop_back();
    }
  }
}

std::string JsonScanner::Closing(size_t outer) const {
  return {closers.rbegin(), closers.rend() - static_cast<ptrdiff_t>(outer)};
}

}  // namespace anyshard::chat
