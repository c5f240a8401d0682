#include "coordinator/grammar/helper.h"

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>
#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <csignal>
#include <exception>
#include <fstream>
#include <map>
#include <new>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/net/limits.h"
#include "common/net/token_mask.h"
#include "coordinator/grammar/channel.h"
#include "coordinator/grammar/helper.pb.h"
#include "coordinator/grammar/limits.h"
#include "coordinator/grammar/reply_rules.h"
#include "coordinator/grammar/rules.h"

namespace anyshard::grammar {
namespace {

// A matcher keeps the parser's states after every byte, in order to roll back.
constexpr int64_t kBytesPerMatcher = 256 * kKiB;
constexpr int64_t kBytesPerToken = 4 * kKiB;
// For a query that brings a whole output, as that of a resumed stream does.
constexpr int kTokensPerSecond = 10'000;
constexpr int64_t kRuleCacheBytes = 64 * kMiB;

// SIGPROF ends the process once it has used so much more CPU time.
void AllowTime(std::chrono::seconds time) {
  const itimerval timer = {.it_value = {.tv_sec = time.count()}};
  setitimer(ITIMER_PROF, &timer, nullptr);
}

int64_t AddressSpaceBytes() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

int64_t PeakResidentBytes() {
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * kKiB;
}

// Without the time and the source line that XGrammar puts first.
std::string MessageOf(const std::exception& error) {
  constexpr size_t kMaxMessageBytes = 400;
  absl::string_view message = error.what();
  if (const size_t end = message.find(": ");
      absl::StartsWith(message, "[") && end != message.npos)
    message.remove_prefix(end + 2);
  return std::string(
      absl::StripAsciiWhitespace(message).substr(0, kMaxMessageBytes));
}

bool Allows(const std::string& mask, int32_t token) {
  return (static_cast<uint8_t>(mask.at(token / 8)) >> token % 8 & 1) != 0;
}

// What all grammars share.
class Compiler {
 public:
  explicit Compiler(const Vocabulary& vocabulary)
      : size_(vocabulary.tokens_size()),
        tokenizer_(Spellings(vocabulary), xgrammar::VocabType::RAW, size_,
                   std::vector<int32_t>()),
        compiler_(tokenizer_, /*max_threads=*/1, /*cache_enabled=*/true,
                  kRuleCacheBytes,
                  /*enable_dynamic_compilation=*/true) {
    for (const int32_t id : vocabulary.marker_ids())
      markers_.push_back(vocabulary.tokens(id));
  }

  absl::StatusOr<xgrammar::CompiledGrammar> Compile(const Form& form) {
    ASSIGN_OR_RETURN(const std::string grammar, WriteGrammar(form, markers_));
    return compiler_.CompileGrammar(grammar, Rules::kRoot);
  }

  std::string MaskOf(xgrammar::GrammarMatcher& matcher) const {
    int64_t words = net::MaskWordsOf({0, size_}).size();
    std::string mask(words * sizeof(uint32_t), '\0');
    DLTensor tensor = {.data = mask.data(),
                       .device = {kDLCPU, 0},
                       .ndim = 1,
                       .dtype = xgrammar::GetBitmaskDLType(),
                       .shape = &words};
    matcher.FillNextTokenBitmask(&tensor);
    return mask;
  }

  // The longest token that `mask` allows, if all others are prefixes of it.
  std::optional<int32_t> ForcedToken(const std::string& mask) const {
    const std::vector<std::string>& spellings = tokenizer_.GetDecodedVocab();
    std::optional<int32_t> longest;
    for (size_t byte = mask.find_first_not_of('\0'); byte != mask.npos;
         byte = mask.find_first_not_of('\0', byte + 1)) {
      for (auto token = static_cast<int32_t>(8 * byte);
           token < std::min<int64_t>(8 * (byte + 1), size_); ++token) {
        if (!Allows(mask, token)) continue;
        if (!longest || spellings[token].starts_with(spellings[*longest])) {
          longest = token;
        } else if (!spellings[*longest].starts_with(spellings[token])) {
          return std::nullopt;
        }
      }
    }
    return longest;
  }

  // XGrammar works out a state's mask when it first gets there, and keeps it
  // for all grammars with an equal rule. Those of JSON are worth having ready.
  void WarmUp() {
    Form form;
    form.set_json_schema(
        R"({"items": [{}, {"maxLength": 99}, {"minLength": 1}]})");
    xgrammar::GrammarMatcher matcher(Compile(form).value());
    for (const char c : absl::string_view("[{\n \"a\": -1.5}, \"b\", \"cd")) {
      matcher.AcceptString({c});
      MaskOf(matcher);
    }
  }

 private:
  static std::vector<std::string> Spellings(const Vocabulary& vocabulary) {
    std::vector<std::string> spellings(vocabulary.tokens().begin(),
                                       vocabulary.tokens().end());
    for (std::string& spelling : spellings) {
      if (absl::StrContains(spelling, kEndOfText)) spelling.clear();
    }
    for (const int32_t id : vocabulary.marker_ids())
      spellings[id] = absl::StrCat(kTokenPrefix, spellings[id]);
    return spellings;
  }

  const int size_;
  const xgrammar::TokenizerInfo tokenizer_;
  xgrammar::GrammarCompiler compiler_;
  std::vector<std::string> markers_;
};

// The process of one grammar.
class GrammarServer {
 public:
  GrammarServer(Compiler& compiler, Channel channel)
      : compiler_(compiler), channel_(std::move(channel)) {}

  void Run() {
    AllowMemory();
    Form form;
    if (!channel_.Send(Answer()) || !channel_.Receive(form) ||
        !Reply(0, [&](Answer&) { return Start(form); }))
      return;
    for (Queries queries; channel_.Receive(queries);) {
      for (const uint64_t id : queries.closed()) {
        if (const auto stream = streams_.extract(id))
          tokens_ -= stream.mapped().tokens;
      }
      for (const Queries::Query& query : queries.queries()) {
        if (!Reply(query.tokens_size(),
                   [&](Answer& answer) { return Match(query, answer); }))
          return;
      }
    }
  }

 private:
  struct Stream {
    xgrammar::GrammarMatcher matcher;
    int tokens = 0;
    std::string mask;  // The last that was sent.
  };

  void AllowMemory() {
    const int64_t bytes = first_address_space_ + kMaxGrammarBytes +
                          std::ssize(streams_) * kBytesPerMatcher +
                          tokens_ * kBytesPerToken;
    rlimit limit = {};
    if (bytes <= allowed_bytes_ || getrlimit(RLIMIT_AS, &limit) != 0) return;
    allowed_bytes_ = bytes + 8 * kMiB;
    limit.rlim_cur = std::min<rlim_t>(allowed_bytes_, limit.rlim_max);
    setrlimit(RLIMIT_AS, &limit);
  }

  // Running out of memory ends the process, as running out of time does.
  template <typename Work>
  bool Reply(int tokens, Work work) {
    AllowTime(kMaxGrammarTime +
              std::chrono::seconds(tokens / kTokensPerSecond));
    Answer answer;
    try {
      answer.set_error(std::string(work(answer).message()));
    } catch (const std::bad_alloc&) {
      return false;
    } catch (const std::exception& error) {
      answer.set_error(
          absl::StrCat("the constraint is invalid: ", MessageOf(error)));
    }
    answer.set_memory_bytes(PeakResidentBytes() - first_resident_);
    return channel_.Send(answer);
  }

  // The first mask is made here too, so that no step has to wait for it.
  absl::Status Start(const Form& form) {
    ASSIGN_OR_RETURN(grammar_, compiler_.Compile(form));
    xgrammar::GrammarMatcher matcher(*grammar_);
    if (compiler_.MaskOf(matcher).find_first_not_of('\0') !=
            std::string::npos ||
        IsComplete(matcher))
      return absl::OkStatus();
    return absl::InvalidArgumentError(
        "the constraint is unsatisfiable: no token can begin its text");
  }

  absl::Status Match(const Queries::Query& query, Answer& answer) {
    auto found = streams_.find(query.matcher());
    if (found == streams_.end())
      found = streams_
                  .emplace(query.matcher(),
                           Stream{xgrammar::GrammarMatcher(*grammar_)})
                  .first;
    Stream& stream = found->second;
    if (stream.tokens > query.kept())
      stream.matcher.Rollback(stream.tokens - query.kept());
    tokens_ -= std::exchange(stream.tokens, query.kept()) - query.kept();
    for (const int32_t token : query.tokens()) {
      AllowMemory();
      if (!stream.matcher.AcceptToken(token)) {
        return absl::InvalidArgumentError(
            absl::StrCat("token ", stream.tokens, " of the output, ", token,
                         ", breaks the constraint"));
      }
      ++stream.tokens;
      ++tokens_;
    }
    AddPlace(stream, answer);
    int guessed = 0;
    for (; guessed < query.draft_size(); ++guessed) {
      const int32_t token = query.draft(guessed);
      if (!Allows(stream.mask, token) || !stream.matcher.AcceptToken(token))
        break;
      AddPlace(stream, answer);
    }
    if (query.wants_forced() && guessed == query.draft_size())
      AddForced(stream, answer);
    if (const int undone = guessed + answer.forced_size(); undone > 0)
      stream.matcher.Rollback(undone);
    return absl::OkStatus();
  }

  // Leaves them in the matcher. XGrammar's own search copies the matcher's
  // whole history, and has no bound.
  void AddForced(Stream& stream, Answer& answer) const {
    std::optional<int32_t> token = compiler_.ForcedToken(stream.mask);
    while (token && answer.forced_size() <= net::kMaxDraftTokens &&
           !IsComplete(stream.matcher) && stream.matcher.AcceptToken(*token)) {
      answer.add_forced(*token);
      token = compiler_.ForcedToken(compiler_.MaskOf(stream.matcher));
    }
  }

  void AddPlace(Stream& stream, Answer& answer) const {
    Answer::Place& place = *answer.add_places();
    if (std::string mask = compiler_.MaskOf(stream.matcher);
        mask != stream.mask)
      place.set_words(stream.mask = std::move(mask));
    place.set_complete(IsComplete(stream.matcher));
  }

  static bool IsComplete(xgrammar::GrammarMatcher& matcher) {
    if (!matcher.AcceptString({kEndOfText})) return false;
    const bool complete = matcher.IsCompleted();
    matcher.Rollback(1);
    return complete;
  }

  Compiler& compiler_;
  const Channel channel_;
  const int64_t first_address_space_ = AddressSpaceBytes();
  const int64_t first_resident_ = PeakResidentBytes();
  int64_t allowed_bytes_ = 0;
  std::optional<xgrammar::CompiledGrammar> grammar_;
  std::map<uint64_t, Stream> streams_;
  int64_t tokens_ = 0;  // Of all streams.
};

}  // namespace

int HelperMain() {
  prctl(PR_SET_NAME, "anyshard-masks");
  // A coordinator that drains still needs its grammars. No child is waited for.
  for (const int signal : {SIGINT, SIGTERM, SIGCHLD})
    std::signal(signal, SIG_IGN);
  // Libraries may have set handlers, which would take their time over a crash.
  for (const int signal : {SIGPROF, SIGSEGV, SIGBUS, SIGFPE, SIGILL})
    std::signal(signal, SIG_DFL);
  const rlimit no_core = {};
  setrlimit(RLIMIT_CORE, &no_core);

  const Channel coordinator(STDIN_FILENO);
  Vocabulary vocabulary;
  if (!coordinator.Receive(vocabulary)) return 1;
  Compiler compiler(std::exchange(vocabulary, {}));
  compiler.WarmUp();
  while (std::optional<Channel> channel = coordinator.ReceiveChannel()) {
    if (fork() != 0) continue;
    close(STDIN_FILENO);
    // If the machine runs out of memory, this is the cheapest process to lose.
    std::ofstream("/proc/self/oom_score_adj") << 1000;
    GrammarServer(compiler, *std::move(channel)).Run();
    _exit(0);
  }
  return 0;
}

}  // namespace anyshard::grammar
