#include "coordinator/text/jinja/strings.h"

#include <string.h>
#include <utf8proc.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "coordinator/text/jinja/error.h"
#include "coordinator/text/unicode.h"

namespace anyshard::jinja {
namespace {

// Takes from one side of `text` the characters for which `matches` holds.
template <typename Predicate>
absl::string_view TakeWhile(absl::string_view& text, Sides side,
                            Predicate matches) {
  const absl::string_view whole = text;
  while (!text.empty()) {
    size_t at = side == kLeft ? 0 : text.size();
    if (!matches(side == kLeft ? text::NextChar(text, at)
                               : text::PreviousChar(text, at)))
      break;
    text = side == kLeft ? text.substr(at) : text.substr(0, at);
  }
  return side == kLeft ? whole.substr(0, whole.size() - text.size())
                       : whole.substr(text.size());
}

template <typename Predicate>
absl::string_view StripIf(absl::string_view text, Sides sides,
                          Predicate matches) {
  if (sides & kLeft) TakeWhile(text, kLeft, matches);
  if (sides & kRight) TakeWhile(text, kRight, matches);
  return text;
}

void AddPart(absl::string_view part, std::vector<Value>& parts, Arena& arena) {
  arena.Spend(1);
  arena.ExpectItems(parts.size());
  parts.push_back(Value::String(part));
}

bool IsLineBreak(char32_t c) {
  return (c >= '\n' && c <= '\r') || (c >= 0x1C && c <= 0x1E) || c == 0x85 ||
         c == 0x2028 || c == 0x2029;
}

bool IsCased(char32_t c) {
  const auto category = utf8proc_category(static_cast<int32_t>(c));
  return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

}  // namespace

bool IsSpace(char32_t c) {
  return text::IsWhiteSpace(c) || (c >= 0x1C && c <= 0x1F);
}

bool IsPrintable(char32_t c) {
  const auto category = utf8proc_category(static_cast<int32_t>(c));
  // Separators and controls come after all that prints.
  return c == ' ' ||
         (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

int64_t CountChars(absl::string_view text, Arena& arena) {
  arena.SpendOnText(text.size());
  return std::count_if(text.begin(), text.end(),
                       [](char c) { return (c & 0xC0) != 0x80; });
}

std::optional<size_t> OffsetOfChar(absl::string_view text, int64_t index,
                                   Arena& arena) {
  const size_t start = index < 0 ? text.size() : 0;
  size_t at = start;
  for (; index > 0 && at < text.size(); --index) text::NextChar(text, at);
  for (; index < 0 && at > 0; ++index) text::PreviousChar(text, at);
  arena.SpendOnText(at > start ? at - start : start - at);
  return index == 0 ? std::optional(at) : std::nullopt;
}

std::vector<Value> SplitChars(absl::string_view text, Arena& arena) {
  std::vector<Value> chars;
  for (size_t at = 0; at < text.size();) {
    const size_t start = at;
    text::NextChar(text, at);
    AddPart(text.substr(start, at - start), chars, arena);
  }
  return chars;
}

size_t Find(absl::string_view text, absl::string_view part, Arena& arena) {
  if (part.empty()) return 0;
  if (part.size() > text.size()) return absl::string_view::npos;
  // Unlike string_view::find, memmem takes linear time on any input.
  const auto* found = static_cast<const char*>(
      memmem(text.data(), text.size(), part.data(), part.size()));
  arena.SpendOnText(found != nullptr ? found - text.data() + part.size()
                                     : text.size());
  return found != nullptr ? found - text.data() : absl::string_view::npos;
}

size_t FindLast(absl::string_view text, absl::string_view part, Arena& arena) {
  if (part.empty()) return text.size();
  for (; text.size() >= part.size(); text.remove_suffix(1)) {
    if (text.size() % kBytesPerStep == 0) arena.Spend(1);
    if (text.back() != part.back()) continue;
    arena.SpendOnText(part.size());
    if (absl::EndsWith(text, part)) return text.size() - part.size();
  }
  return absl::string_view::npos;
}

absl::string_view StripSpace(absl::string_view text, Sides sides) {
  return StripIf(text, sides, IsSpace);
}

absl::string_view Strip(absl::string_view text,
                        std::optional<absl::string_view> chars, Sides sides,
                        Arena& arena) {
  return StripIf(text, sides, [&](char32_t c) {
    arena.Spend(1);
    if (!chars) return IsSpace(c);
    std::string encoded;
    text::AppendChar(c, encoded);
    return Find(*chars, encoded, arena) != absl::string_view::npos;
  });
}

std::vector<Value> Split(absl::string_view text,
                         std::optional<absl::string_view> separator,
                         int64_t cuts, Sides from, Arena& arena) {
  std::vector<Value> parts;
  if (separator) {
    if (separator->empty()) Fail("cannot split at an empty separator");
    for (; cuts != 0; cuts -= cuts > 0) {
      const size_t at =
          (from == kLeft ? Find : FindLast)(text, *separator, arena);
      if (at == absl::string_view::npos) break;
      const absl::string_view before = text.substr(0, at);
      const absl::string_view after = text.substr(at + separator->size());
      AddPart(from == kLeft ? before : after, parts, arena);
      text = from == kLeft ? after : before;
    }
    AddPart(text, parts, arena);
  } else {
    arena.SpendOnText(text.size());
    while (!(text = StripSpace(text, from)).empty()) {
      AddPart(TakeWhile(text, from,
                        [&](char32_t c) { return cuts == 0 || !IsSpace(c); }),
              parts, arena);
      cuts -= cuts > 0;
    }
  }
  if (from == kRight) std::reverse(parts.begin(), parts.end());
  return parts;
}

std::vector<Value> SplitLines(absl::string_view text, bool keep_ends,
                              Arena& arena) {
  arena.SpendOnText(text.size());
  std::vector<Value> lines;
  while (!text.empty()) {
    const absl::string_view line =
        TakeWhile(text, kLeft, [](char32_t c) { return !IsLineBreak(c); });
    size_t end = absl::StartsWith(text, "\r\n") ? 1 : 0;
    if (!text.empty()) text::NextChar(text, end);
    AddPart({line.data(), line.size() + (keep_ends ? end : 0)}, lines, arena);
    text.remove_prefix(end);
  }
  return lines;
}

Value Replace(absl::string_view text, absl::string_view from,
              absl::string_view to, int64_t count, Arena& arena) {
  std::string out;
  for (; count != 0; count -= count > 0) {
    const size_t at = Find(text, from, arena);
    if (at == absl::string_view::npos) break;
    arena.Append(out, text.substr(0, at));
    arena.Append(out, to);
    text.remove_prefix(at + from.size());
    if (!from.empty()) continue;
    // The empty string is found before each character, and at the end.
    if (text.empty()) break;
    size_t size = 0;
    text::NextChar(text, size);
    arena.Append(out, text.substr(0, size));
    text.remove_prefix(size);
  }
  if (out.empty()) return Value::String(text);
  arena.Append(out, text);
  return arena.NewString(out);
}

Value ChangeCase(absl::string_view text, Case to, Arena& arena) {
  arena.Spend(text.size() / 2);
  std::string out;
  bool raise = to != Case::kLower;
  for (size_t at = 0; at < text.size();) {
    const char32_t c = text::NextChar(text, at);
    if (raise && c == U'ß') {
      out += to == Case::kUpper || to == Case::kTitleFilter ? "SS" : "Ss";
    } else if (!raise && c == U'İ') {
      out += "i\u0307";
    } else {
      text::AppendChar((raise ? utf8proc_toupper
                              : utf8proc_tolower)(static_cast<int32_t>(c)),
                       out);
    }
    if (to == Case::kCapitalize) raise = false;
    if (to == Case::kTitle) raise = !IsCased(c);
    if (to == Case::kTitleFilter) {
      raise = IsSpace(c) ||
              (c < 0x80 && absl::StrContains("-({[<", static_cast<char>(c)));
    }
  }
  return arena.NewString(out);
}

Value EscapeHtml(Value text, Arena& arena) {
  if (text.is_markup()) return text;
  static constexpr const char* kEntities[][2] = {{"&", "&amp;"},
                                                 {"<", "&lt;"},
                                                 {">", "&gt;"},
                                                 {"'", "&#39;"},
                                                 {"\"", "&#34;"}};
  for (const auto& [from, to] : kEntities)
    text = Replace(text.text(), from, to, -1, arena);
  return text.AsMarkup();
}

}  // namespace anyshard::jinja
