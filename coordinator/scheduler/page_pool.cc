#include "coordinator/scheduler/page_pool.h"

#include <openssl/sha.h>

#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"

namespace anyshard::scheduler {
namespace {

Prefix Sha256(const std::string& text) {
  Prefix digest;
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(),
         digest.data());
  return digest;
}

template <typename Array>
absl::string_view BytesOf(const Array& values) {
  return {reinterpret_cast<const char*>(values.data()),
          values.size() * sizeof(values[0])};
}

}  // namespace

// The two labels keep a salt from spelling a longer prefix.
Prefix EmptyPrefix(absl::string_view cache_salt,
                   absl::string_view adapter_digest) {
  return Sha256(absl::StrCat("salt", adapter_digest, ":", cache_salt));
}

Prefix Extend(const Prefix& before,
              std::span<const int32_t, model::kPageTokens> tokens) {
  return Sha256(absl::StrCat("page", BytesOf(before), BytesOf(tokens)));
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
    published_.erase(pages_[page].key->prefix);
    const Prefix before = pages_[page].key->before;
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

std::optional<PageId> PagePool::Find(const Prefix& prefix) const {
  const auto found = published_.find(prefix);
  if (found == published_.end()) return std::nullopt;
  return found->second;
}

void PagePool::Publish(PageId page, const Prefix& before,
                       const Prefix& prefix) {
  const auto [entry, added] = published_.try_emplace(prefix, page);
  PageId& holder = entry->second;
  if (added) {
    pages_[page].key = Key{before, prefix};
    ++continuations_[before];
  } else if (!IsInUse(holder)) {
    // The older copy would be forgotten before the pages that follow this one.
    unused_.erase(pages_[holder].place);
    pages_[page].key = std::exchange(pages_[holder].key, std::nullopt);
    empty_.push_back(std::exchange(holder, page));
  }
}

}  // namespace anyshard::scheduler
