#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_JSON_SCANNER_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_JSON_SCANNER_H_

#include <cstddef>
#include <string>

#include "absl/strings/string_view.h"

namespace anyshard::chat {

// Follows strings and brackets through JSON text, without judging it.
struct JsonScanner {
  void Scan(absl::string_view text);

  size_t depth() const { return closers.size(); }
  // The brackets that would close all but the `outer` first ones.
  std::string Closing(size_t outer) const;

  std::string closers;  // One for each open bracket.
  bool in_string = false;
  bool escaped = false;
};

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_JSON_SCANNER_H_
