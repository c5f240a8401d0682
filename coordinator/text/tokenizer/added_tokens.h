#ifndef ANYSHARD_COORDINATOR_TEXT_TOKENIZER_ADDED_TOKENS_H_
#define ANYSHARD_COORDINATOR_TEXT_TOKENIZER_ADDED_TOKENS_H_

#include <bitset>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/string_view.h"

namespace anyshard::text {

inline constexpr size_t kMaxAddedTokenBytes = 1024;

struct AddedToken {
  int32_t id = 0;
  bool lstrip = false;       // Swallows the white space before it.
  bool rstrip = false;       // Swallows the white space after it.
  bool single_word = false;  // Counts only if it touches no word character.
};

// Finds tokens that are matched as literal text, ahead of the model.
class AddedTokens {
 public:
  // Ordinary text, which may be empty, and the token that ends it.
  struct Segment {
    absl::string_view text;
    std::optional<int32_t> id;
  };

  void Add(absl::string_view content, AddedToken token);

  bool empty() const { return edges_.empty(); }

  // Cuts `text` at the leftmost, then longest, matches.
  std::vector<Segment> Split(absl::string_view text) const;

 private:
  // The longest token at `begin` and where it ends, or null.
  std::pair<const AddedToken*, size_t> MatchAt(absl::string_view text,
                                               size_t begin) const;

  // A trie whose root is node 0.
  std::vector<std::optional<AddedToken>> nodes_ = {std::nullopt};
  absl::flat_hash_map<std::pair<uint32_t, char>, uint32_t> edges_;
  std::bitset<256> first_bytes_;
};

}  // namespace anyshard::text

#endif  // ANYSHARD_COORDINATOR_TEXT_TOKENIZER_ADDED_TOKENS_H_
