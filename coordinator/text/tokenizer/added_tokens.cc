#include "coordinator/text/tokenizer/added_tokens.h"

#include <algorithm>

#include "coordinator/text/unicode.h"

namespace anyshard::text {
namespace {

bool TouchesWord(absl::string_view text, size_t begin, size_t end) {
  return (begin > 0 && IsWordChar(PreviousChar(text, begin))) ||
         (end < text.size() && IsWordChar(NextChar(text, end)));
}

size_t SkipSpaceBackward(absl::string_view text, size_t at, size_t limit) {
  size_t probe = at;
  while (at > limit && IsWhiteSpace(PreviousChar(text, probe))) at = probe;
  return at;
}

size_t SkipSpaceForward(absl::string_view text, size_t at) {
  size_t probe = at;
  while (at < text.size() && IsWhiteSpace(NextChar(text, probe))) at = probe;
  return at;
}

}  // namespace

void AddedTokens::Add(absl::string_view content, AddedToken token) {
  if (content.empty()) return;
  first_bytes_.set(static_cast<uint8_t>(content[0]));
  uint32_t node = 0;
  for (const char byte : content) {
    node = edges_.try_emplace({node, byte}, nodes_.size()).first->second;
    if (node == nodes_.size()) nodes_.emplace_back();
  }
  nodes_[node] = token;
}

std::pair<const AddedToken*, size_t> AddedTokens::MatchAt(
    absl::string_view text, size_t begin) const {
  std::pair<const AddedToken*, size_t> longest = {nullptr, begin + 1};
  if (!first_bytes_[static_cast<uint8_t>(text[begin])]) return longest;
  uint32_t node = 0;
  for (size_t at = begin; at < text.size(); ++at) {
    const auto edge = edges_.find({node, text[at]});
    if (edge == edges_.end()) break;
    node = edge->second;
    if (const auto& token = nodes_[node]) longest = {&*token, at + 1};
  }
  return longest;
}

std::vector<AddedTokens::Segment> AddedTokens::Split(
    absl::string_view text) const {
  std::vector<Segment> segments;
  size_t done = 0;
  size_t space_end = 0;  // Keeps a long run from being scanned again and again.
  // As in `tokenizers`, the search resumes at the end of a token's own text, so
  // a token made of white space is found within what another has swallowed.
  for (size_t at = 0; at < text.size();) {
    size_t begin = at;
    auto [token, end] = MatchAt(text, begin);
    at = end;
    if (token == nullptr) continue;
    if (token->single_word && TouchesWord(text, begin, end)) continue;
    if (token->lstrip) {
      begin = std::max(done, SkipSpaceBackward(text, begin, done));
    }
    if (token->rstrip) {
      end = space_end = SkipSpaceForward(text, std::max(end, space_end));
    }
    if (begin >= end) continue;
    segments.push_back(
        {text.substr(done, std::max(begin, done) - done), token->id});
    done = end;
  }
  segments.push_back({text.substr(done), std::nullopt});
  return segments;
}

}  // namespace anyshard::text
