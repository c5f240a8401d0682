#ifndef ANYSHARD_COORDINATOR_GRAMMAR_CHAR_SET_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_CHAR_SET_H_

#include <initializer_list>
#include <span>
#include <utility>
#include <vector>

namespace anyshard::grammar {

// A set of Unicode characters. It never holds a surrogate.
class CharSet {
 public:
  using Run = std::pair<char32_t, char32_t>;  // With both of its ends.
  static constexpr char32_t kLast = 0x10FFFF;

  CharSet() = default;
  CharSet(std::initializer_list<Run> runs) : CharSet(std::vector(runs)) {}
  explicit CharSet(std::vector<Run> runs);
  static CharSet Of(char32_t c) { return {{c, c}}; }
  static CharSet All() { return {{0, kLast}}; }

  CharSet operator~() const;
  CharSet operator|(const CharSet& other) const;
  CharSet operator-(const CharSet& other) const { return ~(~*this | other); }

  bool empty() const { return runs_.empty(); }
  bool Contains(char32_t c) const;
  std::span<const Run> runs() const { return runs_; }  // Ascending, and apart.

 private:
  std::vector<Run> runs_;
};

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_CHAR_SET_H_
