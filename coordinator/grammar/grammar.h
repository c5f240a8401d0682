#ifndef ANYSHARD_COORDINATOR_GRAMMAR_GRAMMAR_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_GRAMMAR_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/executor.h"
#include "coordinator/grammar/channel.h"
#include "coordinator/grammar/helper.pb.h"
#include "coordinator/grammar/launcher.h"

namespace anyshard::grammar {

// What may follow a text.
struct Continuations {
  // As common/net/token_mask.h lays them out. Stop tokens are left to the
  // caller, and the bits after the last token may be set.
  std::shared_ptr<const std::vector<uint32_t>> tokens;
  bool complete = false;  // The text may also end here.
};

// A stream's text: the first `kept` tokens of its last, and then `tokens`.
struct Inquiry {
  int kept = 0;
  std::vector<int32_t> tokens;
  std::vector<int32_t> draft;  // Guesses at what follows.
  bool wants_forced = false;
};

struct Outlook {
  // After the text, and then after each guess, as far as those are allowed.
  std::vector<Continuations> places;
  // If all are: tokens that spell what must come next.
  std::vector<int32_t> forced;
};

// A form, compiled in a process of its own. A thread of its own waits for that
// process, so a slow grammar holds up no other. If the process dies, another
// takes over, and only a stream that kills it twice fails. Thread-safe.
class Grammar {
 public:
  // Runs on the grammar's thread.
  using Callback = std::function<void(absl::StatusOr<Outlook>)>;

  // One stream's place in the grammar.
  class Matcher;

  // `launcher` must outlast all work.
  Grammar(Form form, Launcher& launcher)
      : form_(std::move(form)), launcher_(launcher) {}

  // Waits until it is compiled, which happens only once. InvalidArgument if the
  // form is at fault, and Unavailable if no process can be started.
  absl::Status Compile();
  bool is_compiled() const { return is_compiled_; }
  int64_t memory_bytes() const { return memory_bytes_; }

  // The rest is for a grammar that is compiled, and never blocks.

  std::shared_ptr<Matcher> NewMatcher();
  void Ask(std::shared_ptr<Matcher> matcher, Inquiry inquiry, Callback done);
  // Frees what the process keeps for it.
  void Close(const Matcher& matcher);

  // Answers what has been asked, and nothing after that. For the owner.
  void Stop();

 private:
  struct Question {
    std::shared_ptr<Matcher> matcher;
    Inquiry inquiry;
    Callback done;
  };

  absl::Status StartProcess();
  void AnswerAll();
  // Returns how many it has answered before the process died, if it did.
  size_t Exchange(std::span<const Question> questions);

  const Form form_;
  Launcher& launcher_;
  std::once_flag compiling_;
  absl::Status status_;
  std::atomic<bool> is_compiled_ = false;
  std::atomic<int64_t> memory_bytes_ = 0;

  std::mutex mutex_;
  std::deque<Question> questions_;
  std::vector<uint64_t> closed_;
  uint64_t matchers_ = 0;

  // Once it is compiled, these are the thread's.
  std::optional<Channel> process_;
  int incarnation_ = 0;
  std::optional<Executor> thread_;
};

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_GRAMMAR_H_
