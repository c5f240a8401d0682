#include "coordinator/grammar/grammar.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_format.h"
#include "common/base/json.h"
#include "common/base/status.h"
#include "coordinator/grammar/limits.h"

namespace anyshard::grammar {
namespace {

absl::Status TooCostly(absl::string_view work) {
  return absl::InvalidArgumentError(absl::StrFormat(
      "the constraint is too large or too deeply nested: %s takes more than %d "
      "s of CPU time or %s of memory",
      work, kMaxGrammarTime.count(), FormatBytes(kMaxGrammarBytes)));
}

absl::Status StatusOf(const Answer& answer) {
  return answer.error().empty()
             ? absl::OkStatus()
             : absl::InvalidArgumentError(ToValidUtf8(answer.error()));
}

std::shared_ptr<const std::vector<uint32_t>> WordsOf(const std::string& bytes) {
  const auto words =
      std::make_shared<std::vector<uint32_t>>(bytes.size() / sizeof(uint32_t));
  std::memcpy(words->data(), bytes.data(), bytes.size());
  return words;
}

}  // namespace

// All but the id are the grammar's thread's.
class Grammar::Matcher {
 public:
  explicit Matcher(uint64_t number) : id(number) {}

  const uint64_t id;
  std::vector<int32_t> tokens;
  int incarnation = 0;      // Of the process that has taken
  int taken = 0;            // so many of them.
  bool is_suspect = false;  // A process has died over its last query.
  // Until a process has ended over it. No stream is to fail over a guess.
  bool takes_guesses = true;
  std::shared_ptr<const std::vector<uint32_t>> words;  // The last that came.
};

absl::Status Grammar::Compile() {
  std::call_once(compiling_, [this] {
    status_ = StartProcess();
    if (status_.ok()) thread_.emplace(1);
    is_compiled_ = status_.ok();
  });
  return status_;
}

absl::Status Grammar::StartProcess() {
  ASSIGN_OR_RETURN(Channel process, launcher_.Launch());
  Answer answer;
  if (!process.Send(form_) || !process.Receive(answer))
    return TooCostly("compiling it");
  RETURN_IF_ERROR(StatusOf(answer));
  memory_bytes_ = answer.memory_bytes();
  process_ = std::move(process);
  ++incarnation_;
  return absl::OkStatus();
}

std::shared_ptr<Grammar::Matcher> Grammar::NewMatcher() {
  const std::lock_guard lock(mutex_);
  return std::make_shared<Matcher>(++matchers_);
}

void Grammar::Ask(std::shared_ptr<Matcher> matcher, Inquiry inquiry,
                  Callback done) {
  const std::lock_guard lock(mutex_);
  questions_.push_back(
      {std::move(matcher), std::move(inquiry), std::move(done)});
  if (questions_.size() == 1) thread_->Post([this] { AnswerAll(); });
}

// It goes with the next questions.
void Grammar::Close(const Matcher& matcher) {
  const std::lock_guard lock(mutex_);
  closed_.push_back(matcher.id);
}

void Grammar::Stop() {
  if (is_compiled_) thread_->Stop();
}

// Those that wait together share one trip to the process.
void Grammar::AnswerAll() {
  std::unique_lock lock(mutex_);
  std::deque<Question> waiting = std::exchange(questions_, {});
  lock.unlock();
  while (!waiting.empty()) {
    std::vector<Question> batch;
    for (absl::flat_hash_set<const Matcher*> asked;
         !waiting.empty() && asked.insert(waiting.front().matcher.get()).second;
         waiting.pop_front()) {
      const Question& question = batch.emplace_back(std::move(waiting.front()));
      Matcher& matcher = *question.matcher;
      const Inquiry& inquiry = question.inquiry;
      // After a recovery the whole output comes again.
      const auto same = std::ranges::mismatch(
          std::span(matcher.tokens).subspan(inquiry.kept), inquiry.tokens);
      matcher.taken = std::min(
          matcher.taken,
          inquiry.kept + static_cast<int>(same.in2 - inquiry.tokens.begin()));
      matcher.tokens.resize(inquiry.kept);
      matcher.tokens.insert(matcher.tokens.end(), inquiry.tokens.begin(),
                            inquiry.tokens.end());
    }
    for (std::span<const Question> rest = batch; !rest.empty();) {
      absl::Status status = process_ ? absl::OkStatus() : StartProcess();
      if (status.ok()) {
        rest = rest.subspan(Exchange(rest));
        if (rest.empty()) break;
        process_.reset();
        rest.front().matcher->takes_guesses = false;
        if (!std::exchange(rest.front().matcher->is_suspect, true)) continue;
        status = TooCostly("one of its tokens");
      }
      rest.front().done(status);
      rest = rest.subspan(1);
    }
  }
}

size_t Grammar::Exchange(std::span<const Question> questions) {
  Queries queries;
  {
    const std::lock_guard lock(mutex_);
    queries.mutable_closed()->Add(closed_.begin(), closed_.end());
    closed_.clear();
  }
  for (const Question& question : questions) {
    Matcher& matcher = *question.matcher;
    if (std::exchange(matcher.incarnation, incarnation_) != incarnation_)
      matcher.taken = 0;
    Queries::Query& query = *queries.add_queries();
    query.set_matcher(matcher.id);
    query.set_kept(matcher.taken);
    query.mutable_tokens()->Add(matcher.tokens.begin() + matcher.taken,
                                matcher.tokens.end());
    if (!matcher.takes_guesses) continue;
    const Inquiry& inquiry = question.inquiry;
    query.mutable_draft()->Add(inquiry.draft.begin(), inquiry.draft.end());
    query.set_wants_forced(inquiry.wants_forced);
  }
  if (!process_->Send(queries)) return 0;
  size_t answered = 0;
  for (Answer answer; answered < questions.size() && process_->Receive(answer);
       ++answered) {
    const Question& question = questions[answered];
    Matcher& matcher = *question.matcher;
    memory_bytes_ = answer.memory_bytes();
    matcher.is_suspect = false;
    if (const absl::Status status = StatusOf(answer); !status.ok()) {
      question.done(status);
      continue;
    }
    matcher.taken = static_cast<int>(matcher.tokens.size());
    Outlook outlook = {
        .forced = {answer.forced().begin(), answer.forced().end()}};
    for (const Answer::Place& place : answer.places()) {
      if (place.has_words()) matcher.words = WordsOf(place.words());
      outlook.places.push_back({matcher.words, place.complete()});
    }
    question.done(std::move(outlook));
  }
  return answered;
}

}  // namespace anyshard::grammar
