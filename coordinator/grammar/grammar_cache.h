#ifndef ANYSHARD_COORDINATOR_GRAMMAR_GRAMMAR_CACHE_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_GRAMMAR_CACHE_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "coordinator/grammar/grammar.h"
#include "coordinator/grammar/helper.pb.h"
#include "coordinator/grammar/launcher.h"

namespace anyshard::grammar {

// The grammars of one vocabulary: all that are in use and, within the limits,
// those that were used last. A form that was refused is remembered too.
// Thread-safe.
class GrammarCache {
 public:
  explicit GrammarCache(std::function<Vocabulary()> vocabulary)
      : launcher_(std::move(vocabulary)) {}
  // Waits for the answers to all that has been asked.
  ~GrammarCache();

  // Null unless it is compiled already.
  std::shared_ptr<Grammar> Find(const Form& form);
  // Blocks while it is compiled. The errors are those of Grammar::Compile, and
  // ResourceExhausted if too many are in use.
  absl::StatusOr<std::shared_ptr<Grammar>> Compile(const Form& form);

 private:
  struct Entry {
    std::shared_ptr<Grammar> grammar;
    uint64_t last_use = 0;
  };

  void Evict();

  Launcher launcher_;
  std::mutex mutex_;
  // A grammar is destroyed only from here, and so never on its own thread.
  std::map<std::string, Entry> entries_;
  uint64_t uses_ = 0;
};

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_GRAMMAR_CACHE_H_
