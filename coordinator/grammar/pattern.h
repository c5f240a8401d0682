// Regular expressions as trees, so that they can be narrowed to what a JSON
// string or a tagged argument can hold before XGrammar compiles them.

#ifndef ANYSHARD_COORDINATOR_GRAMMAR_PATTERN_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_PATTERN_H_

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/strings/string_view.h"
#include "coordinator/grammar/char_set.h"

namespace anyshard::grammar {

// How many there may be of something.
struct Count {
  static constexpr int64_t kAny = 1 << 30;  // This or more means no limit.

  bool is_bounded() const { return most < kAny; }
  bool operator==(const Count&) const = default;

  int64_t least = 0;
  int64_t most = kAny;
};

struct Pattern {
  enum class Kind { kCharacter, kSequence, kChoice };
  static constexpr Count kOnce = {1, 1};

  static Pattern Of(CharSet characters, Count repeats = kOnce) {
    return {Kind::kCharacter, std::move(characters), {}, repeats};
  }
  static Pattern Sequence(std::vector<Pattern> parts) {
    return {Kind::kSequence, {}, std::move(parts)};
  }
  static Pattern Choice(std::vector<Pattern> parts) {
    return {Kind::kChoice, {}, std::move(parts)};
  }
  static Pattern Literal(absl::string_view text);
  static Pattern AnyBut(std::span<const absl::string_view> texts);

  // Its matches that have none of these characters. Nothing if there are none.
  std::optional<Pattern> Without(const CharSet& banned) const;
  // Some of its matches of such a length: repetitions share out what is allowed
  // equally. Nothing if that finds none, though some may exist.
  std::optional<Pattern> WithLength(Count length) const;

  Kind kind = Kind::kSequence;
  CharSet characters;
  std::vector<Pattern> parts;
  Count repeats = kOnce;
};

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_PATTERN_H_
