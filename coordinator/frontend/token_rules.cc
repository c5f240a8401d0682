#include "coordinator/frontend/token_rules.h"

#include <algorithm>
#include <span>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/net/token_mask.h"
#include "coordinator/grammar/grammar.h"

namespace anyshard::frontend {
namespace {

using Mask = std::vector<uint32_t>;

void SetBit(Mask& mask, int64_t token, bool value) {
  uint32_t& word = mask[token / net::kMaskWordBits];
  const uint32_t bit = 1U << token % net::kMaskWordBits;
  word = value ? word | bit : word & ~bit;
}

void ClearFrom(int64_t token, Mask& mask) {
  for (; token < std::ssize(mask) * net::kMaskWordBits; ++token)
    SetBit(mask, token, false);
}

bool AllowsNone(const Mask& mask) {
  return std::ranges::all_of(mask, [](uint32_t word) { return word == 0; });
}

class SequenceMasks final : public engine::MaskSource,
                            public std::enable_shared_from_this<SequenceMasks> {
 public:
  explicit SequenceMasks(std::shared_ptr<const TokenRules> rules)
      : rules_(std::move(rules)) {
    if (rules_->grammar != nullptr) matcher_ = rules_->grammar->NewMatcher();
  }
  ~SequenceMasks() override {
    if (matcher_ != nullptr) rules_->grammar->Close(*matcher_);
  }

  void Ask(scheduler::MaskQuery query, Callback done) override {
    output_.resize(query.kept);
    output_.insert(output_.end(), query.tokens.begin(), query.tokens.end());
    std::vector<Tokens> banned = {Banned()};
    for (const int32_t guess : query.draft) {
      output_.push_back(guess);
      banned.push_back(Banned());
    }
    if (matcher_ == nullptr) return done(Answer(nullptr, banned));
    rules_->grammar->Ask(matcher_,
                         {query.kept, std::move(query.tokens),
                          std::move(query.draft), query.wants_forced},
                         [self = shared_from_this(), banned = std::move(banned),
                          done = std::move(done)](
                             const absl::StatusOr<grammar::Outlook>& outlook) {
                           if (!outlook.ok()) return done(outlook.status());
                           done(self->Answer(&*outlook, banned));
                         });
  }

 private:
  using Tokens = std::vector<int32_t>;

  // After the present output.
  std::vector<int32_t> Banned() const {
    std::vector<int32_t> banned;
    if (std::ssize(output_) < rules_->min_tokens)
      banned.assign(rules_->stop_ids.begin(), rules_->stop_ids.end());
    for (const std::vector<int32_t>& phrase : rules_->bad_phrases) {
      const size_t before = phrase.size() - 1;
      if (before <= output_.size() &&
          std::ranges::equal(std::span(phrase).first(before),
                             std::span(output_).last(before)))
        banned.push_back(phrase.back());
    }
    return banned;
  }

  Mask Allowed(const grammar::Continuations& next) const {
    Mask mask = *next.tokens;
    ClearFrom(rules_->vocabulary, mask);
    for (const int32_t id : rules_->stop_ids) SetBit(mask, id, next.complete);
    for (size_t i = 0; i < rules_->allowed.size(); ++i)
      mask[i] &= rules_->allowed[i];
    return mask;
  }

  // `outlook` is null without a grammar.
  absl::StatusOr<scheduler::MaskAnswer> Answer(
      const grammar::Outlook* outlook, const std::vector<Tokens>& banned) {
    scheduler::MaskAnswer answer;
    const size_t places =
        outlook != nullptr ? outlook->places.size() : banned.size();
    for (size_t i = 0; i < places; ++i) {
      Mask mask =
          outlook != nullptr ? Allowed(outlook->places[i]) : rules_->allowed;
      for (const int32_t id : banned[i]) SetBit(mask, id, false);
      if (AllowsNone(mask)) break;
      if (!std::equal(mask.begin(), mask.end(), last_.begin(), last_.end()))
        last_ = scheduler::TokenMask(std::move(mask));
      answer.masks.push_back(last_);
    }
    if (answer.masks.empty()) {
      return absl::InvalidArgumentError(
          "no token can come next: the constraint, bad_words, "
          "allowed_token_ids, stop_token_ids and min_tokens together rule out "
          "all");
    }
    if (outlook != nullptr) answer.forced = outlook->forced;
    return answer;
  }

  const std::shared_ptr<const TokenRules> rules_;
  std::shared_ptr<grammar::Grammar::Matcher> matcher_;
  Tokens output_;              // With the last draft. The engine's thread's.
  scheduler::TokenMask last_;  // The grammar's thread's, if there is one.
};

}  // namespace

absl::StatusOr<TokenRules> TokenRules::Of(
    const v1::GenerateRequest& request,
    const scheduler::SequenceRequest& settings,
    const weights::ServedModel& model) {
  TokenRules rules = {.vocabulary = model.spec.vocabulary,
                      .stop_ids = settings.stop_ids,
                      .min_tokens = settings.min_tokens};
  if (request.allowed_token_ids().empty() && request.bad_words().empty())
    return rules;
  rules.allowed.assign(net::MaskWordsOf({0, rules.vocabulary}).size(),
                       request.allowed_token_ids().empty() ? UINT32_MAX : 0);
  ClearFrom(rules.vocabulary, rules.allowed);
  for (const int32_t id : request.allowed_token_ids())
    SetBit(rules.allowed, id, true);
  for (const std::string& given : request.bad_words()) {
    const absl::string_view word = absl::StripLeadingAsciiWhitespace(given);
    const std::string spellings[] = {
        word.empty() ? given : std::string(word),
        absl::StrCat(" ", word.empty() ? given : word)};
    for (const std::string& spelling : spellings) {
      ASSIGN_OR_RETURN(
          std::vector<int32_t> ids,
          (*model.tokenizer)->Encode(spelling, /*add_special_tokens=*/false));
      if (ids.empty() || ids.back() >= rules.vocabulary) continue;
      if (ids.size() == 1) {
        SetBit(rules.allowed, ids[0], false);
      } else {
        rules.bad_phrases.push_back(std::move(ids));
      }
    }
  }
  if (AllowsNone(rules.allowed))
    return absl::InvalidArgumentError(
        "bad_words and allowed_token_ids leave no token");
  return rules;
}

std::shared_ptr<engine::MaskSource> MakeMaskSource(
    std::shared_ptr<const TokenRules> rules) {
  return rules->empty() ? nullptr
                        : std::make_shared<SequenceMasks>(std::move(rules));
}

}  // namespace anyshard::frontend
