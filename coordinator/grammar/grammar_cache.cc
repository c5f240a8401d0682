#include "coordinator/grammar/grammar_cache.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_format.h"
#include "coordinator/grammar/limits.h"

namespace anyshard::grammar {

GrammarCache::~GrammarCache() {
  for (const auto& [form, entry] : entries_) entry.grammar->Stop();
}

std::shared_ptr<Grammar> GrammarCache::Find(const Form& form) {
  const std::string key = form.SerializeAsString();
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(key);
  if (found == entries_.end() || !found->second.grammar->is_compiled())
    return nullptr;
  found->second.last_use = ++uses_;
  return found->second.grammar;
}

absl::StatusOr<std::shared_ptr<Grammar>> GrammarCache::Compile(
    const Form& form) {
  const std::string key = form.SerializeAsString();
  std::unique_lock lock(mutex_);
  if (!entries_.contains(key)) {
    Evict();
    if (entries_.size() >= kMaxGrammars) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "%d different constraints are in use, which is the limit",
          kMaxGrammars));
    }
    entries_[key].grammar = std::make_shared<Grammar>(form, launcher_);
  }
  Entry& entry = entries_.at(key);
  entry.last_use = ++uses_;
  std::shared_ptr<Grammar> grammar = entry.grammar;
  lock.unlock();

  const absl::Status status = grammar->Compile();
  if (status.ok()) return grammar;
  lock.lock();
  // The next request may have more luck. This grammar has no thread.
  if (const auto found = entries_.find(key); !absl::IsInvalidArgument(status) &&
                                             found != entries_.end() &&
                                             found->second.grammar == grammar)
    entries_.erase(found);
  return status;
}

// Makes room for one more.
void GrammarCache::Evict() {
  std::vector<decltype(entries_)::iterator> idle;
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    if (entry->second.grammar.use_count() == 1) idle.push_back(entry);
  }
  std::ranges::sort(idle, std::greater(),
                    [](auto entry) { return entry->second.last_use; });
  const int64_t in_use = std::ssize(entries_) - std::ssize(idle);
  int64_t room = std::min<int64_t>(kMaxIdleGrammars, kMaxGrammars - in_use) - 1;
  int64_t bytes = 0;
  for (const auto entry : idle) {
    bytes += entry->second.grammar->memory_bytes();
    if (room-- <= 0 || bytes > kMaxIdleGrammarBytes) entries_.erase(entry);
  }
}

}  // namespace anyshard::grammar
