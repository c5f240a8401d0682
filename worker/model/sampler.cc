#include "worker/model/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "absl/strings/str_cat.h"
#include "common/base/random.h"
#include "common/net/conversions.h"

namespace anyshard::runner {
namespace {

static_assert(net::kMaxAlternatives <= kMaxListed);

// Within these, kernels can divide by the temperature.
constexpr float kMinTemperature = 1e-30F;
constexpr float kMaxTemperature = 1e30F;

bool Adjusts(const v1::Sampler& sampler) {
  return sampler.has_penalties() || !sampler.bias().empty();
}

// How many alternatives go with a row's score. Negative if it wants no score.
int AlternativesOf(const LogitRow& row) {
  if (!row.draws()) return row.chunk->scoring().alternatives();
  const v1::Sampler& sampler = row.chunk->sampler();
  return sampler.has_logprobs() ? sampler.logprobs() : -1;
}

Draw MakeDraw(const v1::Chunk& chunk, int32_t row) {
  const v1::Sampler& sampler = chunk.sampler();
  const uint64_t key = Mix64(Mix64(sampler.seed()) + chunk.position() +
                             net::TokenCount(chunk) - 1);
  return {.temperature = sampler.temperature() >= kMinTemperature
                             ? std::min(sampler.temperature(), kMaxTemperature)
                             : 0,
          .key = {static_cast<uint32_t>(key), static_cast<uint32_t>(key >> 32)},
          .slot = chunk.slot(),
          .row = Adjusts(sampler) ? static_cast<int32_t>(net::kLogitRows + row)
                                  : row,
          .counted = sampler.has_penalties() ? 1 : 0};
}

std::optional<Filter> MakeFilter(const v1::Sampler& sampler, const Draw& draw,
                                 int64_t vocabulary) {
  const bool top_k = sampler.top_k() > 0 && sampler.top_k() < vocabulary;
  const bool top_p = sampler.top_p() < 1;
  const bool min_p = sampler.min_p() > 0;
  if (draw.temperature == 0 || !(top_k || top_p || min_p)) return std::nullopt;
  return Filter{
      .row = draw.row,
      .temperature = draw.temperature,
      .max_drop = min_p ? static_cast<float>(
                              -std::log(std::min<double>(sampler.min_p(), 1)) *
                              draw.temperature)
                        : std::numeric_limits<float>::infinity(),
      .top_k = top_k ? sampler.top_k() : 0,
      .top_p = top_p ? std::max(sampler.top_p(), 0.0F) : 1};
}

// The operations may stand in the greatest float for what is not finite.
bool IsFinite(float logit) { return std::abs(logit) < kMaxLogit; }

void WriteScore(std::span<const TokenKey> list, Tally tally, int alternatives,
                v1::ScoredToken& score) {
  const double peak = LogitOf(list[1]);
  const double log_sum = std::log(static_cast<double>(tally.mass) / kPeakMass);
  const auto write = [&](TokenKey key, int64_t rank, v1::TokenLogprob& out) {
    out.set_token_id(IdOf(key));
    out.set_logprob(static_cast<float>(
        std::max<double>(LogitOf(key) - peak - log_sum, -kMaxLogit)));
    out.set_rank(static_cast<int32_t>(rank));
  };
  write(list[0], tally.ahead + 1, *score.mutable_token());
  for (int rank = 1; rank <= alternatives && list[rank] != 0; ++rank)
    write(list[rank], rank, *score.add_top());
}

}  // namespace

absl::StatusOr<Sampler> Sampler::Create(const RankContext& rank, Range held,
                                        Workspace& memory) {
  if (rank.model.vocabulary > kMaxId + 1)
    return absl::UnimplementedError(
        absl::StrCat("vocab_size is ", rank.model.vocabulary, ", but at most ",
                     kMaxId + 1, " tokens can be sampled from"));
  Sampler sampler(rank);
  // The last shard may be ragged, but cuBLAS is fastest on aligned rows.
  ASSIGN_OR_RETURN(
      const View padded,
      memory.Make(DType::kF32, 2 * net::kLogitRows, RoundUp(held.size(), 8)));
  sampler.logits_ = {padded.Columns({0, held.size()}), held.begin,
                     rank.model.vocabulary};
  const struct {
    View& view;
    int64_t rows;
    int64_t words;
  } buffers[] = {
      {sampler.adjustments_, net::kLogitRows, kWordsIn<Adjustment>},
      {sampler.filters_, net::kLogitRows, kWordsIn<Filter>},
      {sampler.draws_, net::kLogitRows, kWordsIn<Draw>},
      {sampler.drawn_, net::kLogitRows, 1},
      {sampler.queries_, net::kLogitRows, kWordsIn<ListQuery>},
      {sampler.lists_, net::kLogitRows, (1 + kMaxListed) * kWordsIn<TokenKey>},
      // No record that ranks exchange is larger than a histogram.
      {sampler.own_, net::kLogitRows, kWordsIn<Histogram>},
      {sampler.gathered_, net::kLogitRows * rank.group.size(),
       kWordsIn<Histogram>},
      {sampler.biases_, held.size(), kWordsIn<Bias>},
      {sampler.seen_, rank.plan.capacity().slots(), held.size()}};
  for (const auto& buffer : buffers) {
    ASSIGN_OR_RETURN(buffer.view,
                     memory.Make(DType::kI32, buffer.rows, buffer.words));
  }
  return sampler;
}

bool Sampler::Accepts(const v1::Chunk& chunk, int64_t vocabulary) {
  const auto known = [&](int32_t id) { return id >= 0 && id < vocabulary; };
  const v1::Sampler& sampler = chunk.sampler();
  const v1::Scoring& scoring = chunk.scoring();
  for (const auto* ids : {&scoring.targets(), &sampler.history().prompt(),
                          &sampler.history().output()}) {
    if (!std::all_of(ids->begin(), ids->end(), known)) return false;
  }
  for (const auto& [id, value] : sampler.bias()) {
    if (!known(id)) return false;
  }
  constexpr Range kAlternatives = {0, net::kMaxAlternatives + 1};
  return scoring.targets_size() <= net::TokenCount(chunk) &&
         kAlternatives.Contains(scoring.alternatives()) &&
         kAlternatives.Contains(sampler.logprobs());
}

template <typename T>
View Sampler::Own(int64_t rows, int64_t per_row) const {
  return Reshape(own_, rows, per_row * kWordsIn<T>);
}

absl::StatusOr<View> Sampler::Gather(View own) {
  const View all =
      Reshape(gathered_, own.rows * rank_.group.size(), own.columns);
  RETURN_IF_ERROR(rank_.collective.AllGather(rank_.group, own.address,
                                             own.bytes(), all.address));
  return all;
}

Sampler::Work Sampler::PlanWork(std::span<const LogitRow> rows,
                                int64_t vocabulary) {
  Work work;
  for (int32_t i = 0; i < std::ssize(rows); ++i) {
    const v1::Chunk& chunk = *rows[i].chunk;
    if (const int alternatives = AlternativesOf(rows[i]); alternatives >= 0) {
      work.scores.push_back(
          {.row = i,
           .count = std::max(1, alternatives),
           .token = rows[i].draws()
                        ? -1 - static_cast<int32_t>(work.draws.size())
                        : chunk.scoring().targets(rows[i].target)});
    }
    if (!rows[i].draws()) continue;
    Draw& draw = work.draws.emplace_back(MakeDraw(chunk, i));
    if (const auto filter = MakeFilter(chunk.sampler(), draw, vocabulary)) {
      draw.filter = static_cast<int32_t>(work.filters.size());
      work.filters.push_back(*filter);
    }
  }
  return work;
}

void Sampler::SetHistory(int32_t slot, const v1::History& history) {
  const Range held = logits_.held();
  std::vector<int32_t> seen(held.size());
  for (const int32_t id : history.prompt()) {
    if (held.Contains(id)) seen[id - held.begin] = kInPrompt;
  }
  for (const int32_t id : history.output()) {
    if (held.Contains(id)) seen[id - held.begin] += kInOutput;
  }
  rank_.backend.Upload(seen.data(), seen_.Rows({slot, slot + 1}));
}

void Sampler::Adjust(std::span<const LogitRow> rows) {
  const Range held = logits_.held();
  std::vector<Adjustment> adjustments;
  std::vector<Bias> biases;
  const auto flush = [&] {
    if (adjustments.empty()) return;
    ops_->Adjust(logits_.values,
                 UploadRecords(rank_.backend, adjustments, adjustments_),
                 UploadRecords(rank_.backend, biases, biases_), seen_);
    adjustments.clear();
    biases.clear();
  };
  for (int32_t i = 0; i < std::ssize(rows); ++i) {
    const v1::Chunk& chunk = *rows[i].chunk;
    const v1::Sampler& sampler = chunk.sampler();
    if (!rows[i].draws() || !Adjusts(sampler)) continue;
    if (sampler.has_history()) SetHistory(chunk.slot(), sampler.history());
    // There is room for any one row's biases.
    if (std::ssize(biases) + sampler.bias_size() > biases_.rows) flush();
    const auto first_bias = static_cast<int32_t>(biases.size());
    for (const auto& [id, value] : sampler.bias()) {
      if (held.Contains(id))
        biases.push_back({static_cast<int32_t>(id - held.begin), value});
    }
    const v1::Penalties& penalties = sampler.penalties();
    adjustments.push_back(
        {.from = i,
         .to = static_cast<int32_t>(net::kLogitRows + i),
         .first_bias = first_bias,
         .biases = static_cast<int32_t>(biases.size()) - first_bias,
         .slot = sampler.has_penalties() ? chunk.slot() : -1,
         .repetition = penalties.repetition() > 0 ? penalties.repetition() : 1,
         .frequency = penalties.frequency(),
         .presence = penalties.presence()});
  }
  flush();
}

absl::StatusOr<View> Sampler::MakeLists(const std::vector<ListQuery>& queries) {
  int32_t longest = 0;
  for (const ListQuery& query : queries)
    longest = std::max(longest, query.count);
  const View own = Own<TokenKey>(std::ssize(queries), 1 + longest);
  ops_->FindLists(logits_, UploadRecords(rank_.backend, queries, queries_),
                  drawn_, own);
  ASSIGN_OR_RETURN(const View gathered, Gather(own));
  const View lists = Reshape(lists_, own.rows, own.columns);
  ops_->MergeLists(gathered, lists);
  return lists;
}

absl::StatusOr<View> Sampler::SettleFilters(
    const std::vector<Filter>& filters) {
  if (filters.empty()) return View{};
  std::vector<ListQuery> queries;
  queries.reserve(filters.size());
  for (const Filter& filter : filters)
    queries.push_back({filter.row, filter.fits_list() ? filter.top_k : 1});
  ASSIGN_OR_RETURN(const View lists, MakeLists(queries));
  const View settled = UploadRecords(rank_.backend, filters, filters_);
  ops_->StartFilters(lists, settled);

  const View own = Own<Histogram>(settled.rows);
  for (const Weight weight : {Weight::kCount, Weight::kMass}) {
    if (std::none_of(filters.begin(), filters.end(), [&](const Filter& filter) {
          return filter.Searches(weight);
        }))
      continue;
    for (int digit = 0; digit < kDigits; ++digit) {
      ops_->FillHistograms(logits_, settled, weight, digit, own);
      ASSIGN_OR_RETURN(const View gathered, Gather(own));
      ops_->ChooseDigits(gathered, weight, digit, settled);
    }
  }
  return settled;
}

absl::Status Sampler::DrawTokens(const Work& work, View last_tokens,
                                 Answers& answers) {
  if (work.draws.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const View filters, SettleFilters(work.filters));
  const View draws = UploadRecords(rank_.backend, work.draws, draws_);
  const View own = Own<Candidate>(draws.rows);
  ops_->FindCandidates(logits_, draws, filters, own);
  ASSIGN_OR_RETURN(const View gathered, Gather(own));
  ops_->PickTokens(gathered, draws, drawn_, last_tokens, logits_.held(), seen_);
  answers.candidates.resize(gathered.rows);
  rank_.backend.Download(gathered, answers.candidates.data());
  return absl::OkStatus();
}

absl::Status Sampler::Queue(std::span<const LogitRow> rows, View last_tokens,
                            Answers& answers) {
  Backend& backend = rank_.backend;
  const Work work = PlanWork(rows, logits_.vocabulary);
  Adjust(rows);
  const int64_t scores = std::ssize(work.scores);
  answers = {.rows = rows,
             .scores = work.scores,
             .tokens = std::vector<int32_t>(work.draws.size()),
             .tallies = std::vector<Tally>(scores * rank_.group.size())};
  RETURN_IF_ERROR(DrawTokens(work, last_tokens, answers));
  if (scores > 0) {
    ASSIGN_OR_RETURN(const View merged, MakeLists(work.scores));
    const View own = Own<Tally>(scores);
    ops_->TallyUp(logits_, queries_.Rows({0, scores}), merged, own);
    ASSIGN_OR_RETURN(const View gathered, Gather(own));
    answers.lists.resize(merged.size() / kWordsIn<TokenKey>);
    backend.Download(merged, answers.lists.data());
    backend.Download(gathered, answers.tallies.data());
  }
  backend.Download(drawn_.Rows({0, std::ssize(answers.tokens)}),
                   answers.tokens.data());
  return absl::OkStatus();
}

void Sampler::Answers::WriteResults() const {
  const int64_t count = std::ssize(scores);
  size_t draw = 0;
  for (const LogitRow& row : rows) {
    if (!row.draws()) continue;
    // NaN is never a candidate, and infinity always wins.
    float best = -kMaxLogit;
    for (size_t i = draw; i < candidates.size(); i += tokens.size()) {
      if (candidates[i].token >= 0) best = std::max(best, candidates[i].score);
    }
    if (!IsFinite(best)) row.result->set_not_finite(true);
    row.result->set_token(tokens[draw++]);
  }
  for (int64_t i = 0; i < count; ++i) {
    Tally sum = {};
    for (int64_t part = i; part < std::ssize(tallies); part += count)
      sum = {sum.mass + tallies[part].mass, sum.ahead + tallies[part].ahead};
    const LogitRow& row = rows[scores[i].row];
    const size_t length = lists.size() / count;
    const std::span list = std::span(lists).subspan(i * length, length);
    if (!IsFinite(LogitOf(list[1]))) row.result->set_not_finite(true);
    WriteScore(list, sum, AlternativesOf(row),
               row.draws() ? *row.result->mutable_token_score()
                           : *row.result->add_target_scores());
  }
}

}  // namespace anyshard::runner
