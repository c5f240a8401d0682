#ifndef ANYSHARD_COORDINATOR_FRONTEND_STOP_MATCHER_H_
#define ANYSHARD_COORDINATOR_FRONTEND_STOP_MATCHER_H_

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace anyshard::frontend {

// Ends a text that arrives in pieces at its first stop string: the one that is
// complete first, and of several the longest. How the text is cut makes no
// difference. For each stop string, a byte takes amortized constant time.
//
// If text and strings are UTF-8, every piece passed on is too. Copies are
// cheap, and independent.
class StopMatcher {
 public:
  // None of `strings` is empty.
  StopMatcher(const std::vector<std::string>& strings, bool include_stop);

  // Returns the text that can no longer become part of a stop string. Unless
  // `may_stop`, strings that end within `text` are passed over. Not to be
  // called after a match.
  std::string Push(absl::string_view text, bool may_stop);

  // The same for a special token that is left out of the text. It counts only
  // if a stop string spells it out, and is returned only as the stop.
  std::string PushHidden(absl::string_view token, bool may_stop);

  // Ends the text, and returns what was held back.
  std::string Finish();

  // The string that ended the text, or null.
  const std::string* match() const { return match_; }

 private:
  // For the method of Knuth, Morris and Pratt.
  struct Pattern {
    std::string text;
    // By length of prefix: that of its longest proper prefix that ends it too.
    std::vector<size_t> borders;

    size_t Advance(size_t matched, char next) const;
  };

  std::string Scan(absl::string_view text, bool may_stop, bool is_hidden);

  std::shared_ptr<const std::vector<Pattern>> patterns_;
  bool include_stop_;
  std::vector<size_t> matched_;  // By pattern.
  std::string held_;
  const std::string* match_ = nullptr;
};

}  // namespace anyshard::frontend

#endif  // ANYSHARD_COORDINATOR_FRONTEND_STOP_MATCHER_H_
