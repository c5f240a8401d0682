// What a constraint may cost. docs/structured-output.md states these.

#ifndef ANYSHARD_COORDINATOR_GRAMMAR_LIMITS_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_LIMITS_H_

#include <chrono>
#include <cstdint>

#include "common/base/units.h"

namespace anyshard::grammar {

// Of a schema, regex, grammar or list of choices, with the tools' parameters.
inline constexpr int64_t kMaxFormBytes = kMiB;
inline constexpr int kMaxGroupDepth = 64;  // In a regex.
// Of one value, once anyOf, oneOf and allOf are multiplied out.
inline constexpr int kMaxAlternatives = 4096;

// CPU time, to compile a grammar and again for each mask.
inline constexpr std::chrono::seconds kMaxGrammarTime{2};
// Besides what each of its streams holds.
inline constexpr int64_t kMaxGrammarBytes = 512 * kMiB;

inline constexpr int kMaxGrammars = 512;  // In use at once.
// Those that are kept though no request uses them.
inline constexpr int kMaxIdleGrammars = 64;
inline constexpr int64_t kMaxIdleGrammarBytes = 512 * kMiB;

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_LIMITS_H_
