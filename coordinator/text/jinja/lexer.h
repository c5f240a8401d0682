#ifndef ANYSHARD_COORDINATOR_TEXT_JINJA_LEXER_H_
#define ANYSHARD_COORDINATOR_TEXT_JINJA_LEXER_H_

#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace anyshard::jinja {

struct Token {
  enum Type {
    kText,  // Outside tags.
    kBeginOutput,
    kBeginTag,
    kClose,  // "}}" or "%}".
    kName,
    kString,  // With its escapes resolved.
    kInteger,
    kFloat,
    kSymbol,
    kEnd,
  };

  Type type;
  std::string text;
  int line;
};

// Cuts up a template, dropping its comments and the white space that its tags
// strip. The last token is kEnd. `source` must be valid UTF-8. Throws Error.
std::vector<Token> Lex(absl::string_view source);

}  // namespace anyshard::jinja

#endif  // ANYSHARD_COORDINATOR_TEXT_JINJA_LEXER_H_
