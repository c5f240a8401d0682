// Python's view of text: a sequence of code points. Results that are parts of
// the input point into it.

#ifndef ANYSHARD_COORDINATOR_TEXT_JINJA_STRINGS_H_
#define ANYSHARD_COORDINATOR_TEXT_JINJA_STRINGS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "coordinator/text/jinja/value.h"

namespace anyshard::jinja {

enum Sides { kLeft = 1, kRight = 2, kBoth = 3 };

bool IsSpace(char32_t c);
bool IsPrintable(char32_t c);

int64_t CountChars(absl::string_view text, Arena& arena);

// The offset of character `index`, which counts from the end if negative, or
// nothing if that lies outside [0, text.size()]. Reads only as far as it must.
std::optional<size_t> OffsetOfChar(absl::string_view text, int64_t index,
                                   Arena& arena);

std::vector<Value> SplitChars(absl::string_view text, Arena& arena);

// Offsets in bytes, or npos.
size_t Find(absl::string_view text, absl::string_view part, Arena& arena);
size_t FindLast(absl::string_view text, absl::string_view part, Arena& arena);

absl::string_view StripSpace(absl::string_view text, Sides sides);

// Strips `chars`, or white space if there are none.
absl::string_view Strip(absl::string_view text,
                        std::optional<absl::string_view> chars, Sides sides,
                        Arena& arena);

// Cuts at `separator`, or else at runs of white space, at most `cuts` times if
// that is not negative, starting from the side `from`.
std::vector<Value> Split(absl::string_view text,
                         std::optional<absl::string_view> separator,
                         int64_t cuts, Sides from, Arena& arena);

std::vector<Value> SplitLines(absl::string_view text, bool keep_ends,
                              Arena& arena);

Value Replace(absl::string_view text, absl::string_view from,
              absl::string_view to, int64_t count, Arena& arena);

// Letters are mapped one to one, except for ß and İ. kTitle starts a word after
// anything but a letter, kTitleFilter after white space, "-" or a bracket.
enum class Case { kLower, kUpper, kCapitalize, kTitle, kTitleFilter };
Value ChangeCase(absl::string_view text, Case to, Arena& arena);

// As markup; `text` itself if it is markup already.
Value EscapeHtml(Value text, Arena& arena);

}  // namespace anyshard::jinja

#endif  // ANYSHARD_COORDINATOR_TEXT_JINJA_STRINGS_H_
