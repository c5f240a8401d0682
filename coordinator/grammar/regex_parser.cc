#include "coordinator/grammar/regex_parser.h"

#include <optional>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "coordinator/grammar/limits.h"
#include "coordinator/text/unicode.h"

namespace anyshard::grammar {
namespace {

std::optional<CharSet> Shorthand(char letter) {
  CharSet set;
  switch (absl::ascii_tolower(letter)) {
    case 'd':
      set = {{'0', '9'}};
      break;
    case 'w':
      set = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
      break;
    case 's':
      set = {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},
             {0x1680, 0x1680}, {0x2000, 0x200A}, {0x2028, 0x2029},
             {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000},
             {0xFEFF, 0xFEFF}};
      break;
    default:
      return std::nullopt;
  }
  return absl::ascii_isupper(letter) ? ~set : set;
}

// The first error sticks, and ends the text.
class RegexParser {
 public:
  RegexParser(absl::string_view regex, Anchoring anchoring)
      : whole_(regex), rest_(regex), anchoring_(anchoring) {}

  absl::StatusOr<Pattern> Parse() && {
    Pattern pattern = ReadChoice(0, /*at_start=*/true).pattern;
    if (!rest_.empty()) Fail("a ) closes nothing");
    if (!status_.ok()) return status_;
    return pattern;
  }

 private:
  struct Piece {
    Pattern pattern;
    bool has_begin = false;  // These two say which anchors it holds.
    bool has_end = false;
  };

  void Fail(absl::string_view why) {
    status_.Update(absl::InvalidArgumentError(
        absl::StrCat(why, " (at byte ", whole_.size() - rest_.size(), ")")));
    rest_ = {};
  }

  bool Take(absl::string_view text) {
    return absl::ConsumePrefix(&rest_, text);
  }

  char32_t TakeChar() {
    if (rest_.empty()) {
      Fail("it ends too soon");
      return 0;
    }
    size_t size = 0;
    const char32_t c = text::NextChar(rest_, size);
    rest_.remove_prefix(size);
    return c;
  }

  absl::string_view TakeWhile(bool (*test)(unsigned char), size_t most) {
    size_t size = 0;
    while (size < most && size < rest_.size() && test(rest_[size])) ++size;
    const absl::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  Piece ReadChoice(int depth, bool at_start) {
    Piece choice = {Pattern::Choice({})};
    do {
      Piece branch = ReadSequence(depth, at_start);
      if (depth == 0 && anchoring_ == Anchoring::kAsWritten &&
          !(branch.has_begin && branch.has_end)) {
        std::vector<Pattern>& parts = branch.pattern.parts;
        parts.insert(branch.has_end ? parts.begin() : parts.end(),
                     Pattern::Of(CharSet::All(), {}));
      }
      choice.has_begin |= branch.has_begin;
      choice.has_end |= branch.has_end;
      choice.pattern.parts.push_back(std::move(branch.pattern));
    } while (Take("|"));
    if (choice.pattern.parts.size() == 1)
      choice.pattern.kind = Pattern::Kind::kSequence;
    return choice;
  }

  Piece ReadSequence(int depth, bool at_start) {
    Piece sequence;
    while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') {
      if (Take("^") || Take("\\A")) {
        if (!at_start) Fail("^ is supported only at the start");
        sequence.has_begin = true;
        continue;
      }
      if (Take("$") || Take("\\z") || Take("\\Z")) {
        sequence.has_end = true;
        continue;
      }
      if (sequence.has_end) Fail("$ is supported only at the end");
      Piece piece = ReadAtom(depth, std::exchange(at_start, false));
      if (const std::optional<Count> repeats = ReadRepeats()) {
        piece.pattern.repeats = *repeats;
        if (repeats->most > 1 && (piece.has_begin || piece.has_end))
          Fail("^ and $ cannot be repeated");
        Take("?");  // A lazy repetition matches the same texts.
      }
      sequence.has_begin |= piece.has_begin;
      sequence.has_end |= piece.has_end;
      sequence.pattern.parts.push_back(std::move(piece.pattern));
    }
    return sequence;
  }

  Piece ReadAtom(int depth, bool at_start) {
    if (ReadRepeats())
      Fail("a repetition follows nothing that it could repeat");
    if (Take("[")) return {Pattern::Of(ReadClass())};
    if (Take("."))
      return {
          Pattern::Of(~CharSet{{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}})};
    if (!Take("(")) return {Pattern::Of(ReadCharacter())};
    if (depth == kMaxGroupDepth) {
      Fail(absl::StrCat("groups are nested more than ", kMaxGroupDepth,
                        " deep"));
      return {};
    }
    if (Take("?=") || Take("?!") || Take("?<=") || Take("?<!")) {
      Fail("lookahead and lookbehind are not supported");
    } else if (Take("?<") || Take("?P<")) {
      while (TakeChar() != '>' && status_.ok()) {
      }
    } else if (!Take("?:") && Take("?")) {
      Fail("flags and other groups that begin with (? are not supported");
    }
    Piece group = ReadChoice(depth + 1, at_start);
    if (!Take(")")) Fail("a ( is never closed");
    return group;
  }

  std::optional<Count> ReadRepeats() {
    if (Take("*")) return Count{};
    if (Take("+")) return Count{.least = 1};
    if (Take("?")) return Count{0, 1};
    const absl::string_view before = rest_;
    if (!Take("{")) return std::nullopt;
    const absl::string_view least =
        TakeWhile(absl::ascii_isdigit, rest_.size());
    const bool has_comma = Take(",");
    const absl::string_view most =
        has_comma ? TakeWhile(absl::ascii_isdigit, rest_.size()) : least;
    if (!Take("}") || (least.empty() && !has_comma)) {
      rest_ = before;  // The brace is a plain character.
      return std::nullopt;
    }
    Count count;
    if (!absl::SimpleAtoi(least, &count.least) || count.least >= Count::kAny ||
        (!most.empty() && !absl::SimpleAtoi(most, &count.most)) ||
        count.least > count.most) {
      Fail("a repetition must be {n}, {n,} or {n,m} with n no more than m");
      return Count{};
    }
    return Count{count.least, std::min(count.most, Count::kAny)};
  }

  CharSet ReadClass() {
    const bool negated = Take("^");
    if (Take("]")) Fail("a class begins with ]: write \\]");
    std::vector<CharSet::Run> runs;
    while (status_.ok() && !Take("]")) {
      if (Take("[:")) Fail("classes such as [:alpha:] are not supported");
      const CharSet first = ReadCharacter();
      runs.insert(runs.end(), first.runs().begin(), first.runs().end());
      const std::optional<char32_t> low = single_;
      if (!low || absl::StartsWith(rest_, "-]") || !Take("-")) continue;
      ReadCharacter();
      if (single_ < low) Fail("a range in a class is out of order");
      runs.emplace_back(*low, single_.value_or(0));
    }
    const CharSet set(std::move(runs));
    return negated ? ~set : set;
  }

  // Sets `single_` too, unless this is a shorthand such as \d.
  CharSet ReadCharacter() {
    single_.reset();
    if (!Take("\\")) return CharSet::Of(*(single_ = TakeChar()));
    if (const auto set = Shorthand(rest_.empty() ? '\0' : rest_[0])) {
      rest_.remove_prefix(1);
      return *set;
    }
    return CharSet::Of(*(single_ = ReadEscape()));
  }

  char32_t ReadEscape() {
    if (Take("x")) return ReadHex(2, 2);
    if (Take("u{")) {
      const char32_t c = ReadHex(1, 6);
      if (!Take("}")) Fail("a \\u{ is never closed");
      return c;
    }
    if (Take("u")) {
      const char32_t c = ReadHex(4, 4);
      if (c >> 10 != 0xD800 >> 10 || !Take("\\u")) return c;
      return 0x10000 + ((c & 0x3FF) << 10 | (ReadHex(4, 4) & 0x3FF));
    }
    const char32_t c = TakeChar();
    if (c >= 0x80 || !absl::ascii_isalnum(c)) return c;
    const char letter = static_cast<char>(c);
    if (const size_t at = absl::string_view("tnvfr").find(letter);
        at != absl::string_view::npos)
      return '\t' + at;
    if (letter == '0' && (rest_.empty() || !absl::ascii_isdigit(rest_[0])))
      return 0;
    Fail(absl::StrCat(
        absl::ascii_isdigit(letter) ? "the backreference" : "the escape", " \\",
        std::string(1, letter), " is not supported"));
    return 0;
  }

  char32_t ReadHex(size_t least, size_t most) {
    const absl::string_view digits = TakeWhile(absl::ascii_isxdigit, most);
    uint32_t value = 0;
    if (digits.size() < least || !absl::SimpleHexAtoi(digits, &value))
      Fail("an escape lacks hexadecimal digits");
    return value;
  }

  const absl::string_view whole_;
  absl::string_view rest_;
  const Anchoring anchoring_;
  std::optional<char32_t> single_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<Pattern> ParseRegex(absl::string_view regex,
                                   Anchoring anchoring) {
  if (text::FindInvalidUtf8(regex))
    return absl::InvalidArgumentError("it is not UTF-8");
  return RegexParser(regex, anchoring).Parse();
}

}  // namespace anyshard::grammar
