#include "coordinator/grammar/pattern.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "common/base/range.h"
#include "coordinator/text/unicode.h"

namespace anyshard::grammar {
namespace {

int64_t Saturated(int64_t count) { return std::min(count, Count::kAny); }

Count LengthOf(const Pattern& pattern);

// Without its repetitions.
Count UnitLength(const Pattern& pattern) {
  if (pattern.kind == Pattern::Kind::kCharacter) return Pattern::kOnce;
  const bool is_choice = pattern.kind == Pattern::Kind::kChoice;
  Count length = {is_choice ? Count::kAny : 0, 0};
  for (const Pattern& part : pattern.parts) {
    const auto [least, most] = LengthOf(part);
    length = is_choice ? Count{std::min(length.least, least),
                               std::max(length.most, most)}
                       : Count{Saturated(length.least + least),
                               Saturated(length.most + most)};
  }
  return length;
}

Count LengthOf(const Pattern& pattern) {
  const Count unit = UnitLength(pattern);
  return {Saturated(unit.least * pattern.repeats.least),
          Saturated(unit.most * pattern.repeats.most)};
}

// The pieces that follow each other in `pattern`, each with its own repeats.
void Flatten(const Pattern& pattern, std::vector<Pattern>& pieces) {
  if (pattern.kind != Pattern::Kind::kSequence ||
      pattern.repeats != Pattern::kOnce)
    return pieces.push_back(pattern);
  for (const Pattern& part : pattern.parts) Flatten(part, pieces);
}

void Lengthen(std::span<Pattern> pieces, int64_t missing) {
  for (Pattern& piece : pieces) {
    const int64_t unit = UnitLength(piece).least;
    if (missing <= 0 || unit == 0) continue;
    const int64_t more = std::min(CeilDiv(missing, unit),
                                  piece.repeats.most - piece.repeats.least);
    piece.repeats.least += more;
    missing -= more * unit;
  }
}

// Leaves it longer if it finds no way.
void ShortenPiece(Pattern& piece, int64_t most) {
  if (LengthOf(piece).most <= most) return;
  Count& repeats = piece.repeats;
  const Count unit = UnitLength(piece);
  // Repetitions within a repetition get as much room as it does.
  const int64_t times = unit.is_bounded()
                            ? most / unit.most
                            : std::min(static_cast<int64_t>(std::sqrt(most)),
                                       most / std::max<int64_t>(1, unit.least));
  repeats.most = std::clamp(times, repeats.least, repeats.most);
  if (repeats.most == 0 || piece.kind == Pattern::Kind::kCharacter) return;
  const Count room = {0, most / repeats.most};
  const auto shorten = [&](const Pattern& part) {
    return part.WithLength(room);
  };
  if (piece.kind == Pattern::Kind::kSequence) {
    if (const std::optional<Pattern> kept =
            shorten(Pattern::Sequence(piece.parts)))
      piece.parts = {*kept};
    return;
  }
  std::vector<Pattern> branches;
  for (const Pattern& branch : piece.parts) {
    if (std::optional<Pattern> kept = shorten(branch))
      branches.push_back(*std::move(kept));
  }
  if (!branches.empty()) piece.parts = std::move(branches);
}

void Shorten(std::span<Pattern> pieces, int64_t most) {
  std::vector<Pattern*> order;
  for (Pattern& piece : pieces) {
    most -= LengthOf(piece).least;
    order.push_back(&piece);
  }
  // What the more rigid ones leave over goes to the others.
  std::ranges::stable_sort(order, {}, [](const Pattern* piece) {
    return LengthOf(*piece).most - LengthOf(*piece).least;
  });
  int64_t left = std::ssize(order);
  for (Pattern* piece : order) {
    const int64_t least = LengthOf(*piece).least;
    ShortenPiece(*piece, least + std::max<int64_t>(0, most) / left--);
    most -= LengthOf(*piece).most - least;
  }
}

// Where a text that has gone one way through a trie of `texts` can go on: it
// may end where none of them does, or leave them all with its next character.
struct Exits {
  Pattern ending = Pattern::Choice({});
  Pattern leaving = Pattern::Choice({});
};

Exits ExitsOf(std::span<const absl::string_view> texts) {
  std::map<char32_t, std::vector<absl::string_view>> children;
  for (const absl::string_view one : texts) {
    if (one.empty()) continue;
    size_t at = 0;
    const char32_t first = text::NextChar(one, at);
    children[first].push_back(one.substr(at));
  }
  Exits exits;
  if (std::ranges::count(texts, "") == 0) exits.ending.parts.emplace_back();
  CharSet others = CharSet::All();
  for (const auto& [c, rests] : children) {
    const Pattern step = Pattern::Of(CharSet::Of(c));
    Exits deeper = ExitsOf(rests);
    exits.ending.parts.push_back(
        Pattern::Sequence({step, std::move(deeper.ending)}));
    exits.leaving.parts.push_back(
        Pattern::Sequence({step, std::move(deeper.leaving)}));
    others = others - step.characters;
  }
  exits.leaving.parts.push_back(Pattern::Of(others));
  return exits;
}

}  // namespace

Pattern Pattern::Literal(absl::string_view text) {
  Pattern literal;
  for (size_t at = 0; at < text.size();)
    literal.parts.push_back(Of(CharSet::Of(text::NextChar(text, at))));
  return literal;
}

Pattern Pattern::AnyBut(std::span<const absl::string_view> texts) {
  const auto [ending, leaving] = ExitsOf(texts);
  return Choice({ending, Sequence({leaving, Of(CharSet::All(), {})})});
}

std::optional<Pattern> Pattern::Without(const CharSet& banned) const {
  Pattern rest = {kind, characters - banned, {}, repeats};
  for (const Pattern& part : parts) {
    if (std::optional<Pattern> kept = part.Without(banned))
      rest.parts.push_back(*std::move(kept));
  }
  const bool matches = kind == Kind::kCharacter ? !rest.characters.empty()
                       : kind == Kind::kChoice
                           ? !rest.parts.empty()
                           : rest.parts.size() == parts.size();
  if (matches && repeats.most > 0) return rest;
  return repeats.least == 0 ? std::optional(Pattern()) : std::nullopt;
}

std::optional<Pattern> Pattern::WithLength(Count length) const {
  const auto fits = [&](const Pattern& pattern) {
    const Count own = LengthOf(pattern);
    return own.least >= length.least && own.most <= length.most;
  };
  if (fits(*this)) return *this;
  Pattern fitted;
  Flatten(*this, fitted.parts);
  if (fitted.parts.size() == 1 && fitted.parts[0].kind == Kind::kChoice &&
      fitted.parts[0].repeats == kOnce) {
    Pattern choice = Choice({});
    for (const Pattern& branch : fitted.parts[0].parts) {
      if (std::optional<Pattern> kept = branch.WithLength(length))
        choice.parts.push_back(*std::move(kept));
    }
    return choice.parts.empty() ? std::nullopt : std::optional(choice);
  }
  Lengthen(fitted.parts, length.least - LengthOf(fitted).least);
  if (LengthOf(fitted).most > length.most) Shorten(fitted.parts, length.most);
  return fits(fitted) ? std::optional(fitted) : std::nullopt;
}

}  // namespace anyshard::grammar
