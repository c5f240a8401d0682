#include "coordinator/scheduler/page_pool.h"

#include <openssl/sha.h>

#include <algorithm>
#include <cstring>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"

namespace anyshard::scheduler {

Prefix EmptyPrefix(absl::string_view cache_salt,
                   absl::string_view adapter_digest) {
  // With a weaker hash, a client could find a salt that files one adapter's
  // pages under another's prefix.
  const std::string text = absl::StrCat(adapter_digest, ":", cache_salt);
  unsigned char digest[SHA256_DIGEST_LENGTH];
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(),
         digest);
  uint64_t word = 0;
  std::memcpy(&word, digest, sizeof(word));
  // The top bit sets these apart from the prefixes that a pool counts up.
  return Prefix{word | uint64_t{1} << 63};
}

PageId PagePool::Take() {
  ANYSHARD_CHECK(available() > 0);
  PageId page = 0;
  if (!empty_.empty()) {
    page = empty_.back();
    empty_.pop_back();
  } else if (std::ssize(pages_) < capacity_ && cached() <= max_cached_) {
    page = static_cast<PageId>(pages_.size());
    pages_.emplace_back();
  } else {
    page = unused_.front();
    unused_.pop_front();
    published_.erase(*pages_[page].key);
    const Prefix before = pages_[page].key->first;
    if (--continuations_[before] == 0) continuations_.erase(before);
    pages_[page].key.reset();
  }
  pages_[page].references = 1;
  ++in_use_;
  return page;
}

void PagePool::Retain(PageId page) {
  if (pages_[page].references++ > 0) return;
  unused_.erase(pages_[page].place);
  ++in_use_;
}

void PagePool::Release(PageId page) {
  ANYSHARD_CHECK(IsInUse(page));
  if (--pages_[page].references > 0) return;
  --in_use_;
  if (pages_[page].key) {
    pages_[page].place = unused_.insert(unused_.end(), page);
  } else {
    empty_.push_back(page);
  }
}

PagePool::Key PagePool::KeyOf(Prefix before, Tokens tokens) {
  Key key = {before, {}};
  std::copy(tokens.begin(), tokens.end(), key.second.begin());
  return key;
}

std::optional<PagePool::Hit> PagePool::Find(Prefix before,
                                            Tokens tokens) const {
  const auto found = published_.find(KeyOf(before, tokens));
  if (found == published_.end()) return std::nullopt;
  return found->second;
}

Prefix PagePool::Publish(PageId page, Prefix before, Tokens tokens) {
  const auto [entry, added] = published_.try_emplace(
      KeyOf(before, tokens), Hit{page, Prefix{++last_prefix_}});
  PageId& holder = entry->second.page;
  if (added) {
    pages_[page].key = entry->first;
    ++continuations_[before];
  } else if (!IsInUse(holder)) {
    // The older copy would be forgotten before the pages that follow this one.
    unused_.erase(pages_[holder].place);
    pages_[page].key = std::exchange(pages_[holder].key, std::nullopt);
    empty_.push_back(std::exchange(holder, page));
  }
  return entry->second.prefix;
}

}  // namespace anyshard::scheduler
