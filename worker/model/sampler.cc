#include "worker/model/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "absl/strings/str_cat.h"
#include "common/base/random.h"
#include "common/net/token_mask.h"

namespace anyshard::runner {
namespace {

static_assert(net::kMaxAlternatives <= kMaxListed);
static_assert(net::kMaxDraftTokens <= kMaxDrafted);

// Within these, kernels can divide by the temperature.
constexpr float kMinTemperature = 1e-30F;
constexpr float kMaxTemperature = 1e30F;

// The ids that must not be drawn yet.
const std::set<int32_t>* BannedIn(const LogitRow& row) {
  return row.position() + 1 < row.sampling->min_length ? &row.sampling->stop_ids
                                                       : nullptr;
}

bool Adjusts(const LogitRow& row) {
  return row.draws() && (row.sampling->penalties || row.mask != nullptr ||
                         !row.sampling->bias.empty() || BannedIn(row));
}

// A row's biases and bans among the ids `held`, each id at most once.
std::vector<Bias> BiasesOf(const LogitRow& row, Range held) {
  std::vector<Bias> biases;
  const auto add = [&](int32_t id, float value) {
    if (held.Contains(id))
      biases.push_back({static_cast<int32_t>(id - held.begin), value});
  };
  const std::set<int32_t>* banned = BannedIn(row);
  for (const auto& [id, value] : row.sampling->bias) {
    if (banned == nullptr || !banned->contains(id)) add(id, value);
  }
  if (banned == nullptr) return biases;
  for (const int32_t id : *banned)
    add(id, -std::numeric_limits<float>::infinity());
  return biases;
}

// How many alternatives go with a row's score. Negative if it wants no score.
int AlternativesOf(const LogitRow& row) {
  return row.draws() ? row.sampling->logprobs.value_or(-1)
                     : row.chunk->alternatives;
}

// As in Draw::follows.
int32_t FollowsOf(const LogitRow& row) {
  if (row.draft.empty()) return -1;
  return row.abandoned ? kMaxId + 1 : row.draft.back();
}

// `index` is that of the logits that it draws from.
Draw MakeDraw(const LogitRow& row, int64_t index) {
  const SamplingParams& sampling = *row.sampling;
  const uint64_t key = Mix64(Mix64(sampling.seed) + row.position());
  return {.temperature = sampling.temperature >= kMinTemperature
                             ? std::min(sampling.temperature, kMaxTemperature)
                             : 0,
          .key = {static_cast<uint32_t>(key), static_cast<uint32_t>(key >> 32)},
          .slot = row.chunk->slot,
          .row = static_cast<int32_t>(index),
          .counted = sampling.penalties ? 1 : 0,
          .follows = FollowsOf(row)};
}

std::optional<Filter> MakeFilter(const SamplingParams& sampling,
                                 const Draw& draw, int64_t vocabulary) {
  const bool top_k = sampling.top_k > 0 && sampling.top_k < vocabulary;
  const bool top_p = sampling.top_p < 1;
  const bool min_p = sampling.min_p > 0;
  if (draw.temperature == 0 || !(top_k || top_p || min_p)) return std::nullopt;
  return Filter{
      .row = draw.row,
      .temperature = draw.temperature,
      .max_drop = min_p ? static_cast<float>(
                              -std::log(std::min<double>(sampling.min_p, 1)) *
                              draw.temperature)
                        : std::numeric_limits<float>::infinity(),
      .top_k = top_k ? sampling.top_k : 0,
      .top_p = top_p ? std::max(sampling.top_p, 0.0F) : 1};
}

// The operations may stand in the greatest float for what is not finite.
bool IsFinite(float logit) { return std::abs(logit) < kMaxLogit; }

ScoredToken ScoreOf(std::span<const TokenKey> list, Tally tally,
                    int alternatives) {
  const double peak = LogitOf(list[1]);
  const double log_sum = std::log(static_cast<double>(tally.mass) / kPeakMass);
  const auto logprob = [&](TokenKey key, int64_t rank) {
    return TokenLogprob{IdOf(key),
                        static_cast<float>(std::max<double>(
                            LogitOf(key) - peak - log_sum, -kMaxLogit)),
                        static_cast<int32_t>(rank)};
  };
  ScoredToken score = {logprob(list[0], tally.ahead + 1)};
  for (int rank = 1; rank <= alternatives && list[rank] != 0; ++rank)
    score.top.push_back(logprob(list[rank], rank));
  return score;
}

}  // namespace

absl::StatusOr<Sampler> Sampler::Create(const RankContext& rank, Range held,
                                        int64_t slots, Workspace& memory) {
  if (rank.model.vocabulary > kMaxId + 1)
    return absl::UnimplementedError(
        absl::StrCat("vocab_size is ", rank.model.vocabulary, ", but at most ",
                     kMaxId + 1, " tokens can be sampled from"));
  Sampler sampler(rank);
  const int64_t rows = sampler.room();
  // The last shard may be ragged, but cuBLAS is fastest on aligned rows.
  ASSIGN_OR_RETURN(const View padded,
                   memory.Make(DType::kF32, 2 * rows, RoundUp(held.size(), 8)));
  sampler.logits_ = {padded.Columns({0, held.size()}), held.begin,
                     rank.model.vocabulary};
  const struct {
    View& view;
    int64_t rows;
    int64_t words;
  } buffers[] = {
      {sampler.adjustments_, rows, kWordsIn<Adjustment>},
      {sampler.filters_, rows, kWordsIn<Filter>},
      {sampler.draws_, rows, kWordsIn<Draw>},
      {sampler.drawn_, rows, 1},
      {sampler.queries_, rows, kWordsIn<ListQuery>},
      {sampler.lists_, rows, (1 + kMaxListed) * kWordsIn<TokenKey>},
      // No record that ranks exchange is larger than a histogram.
      {sampler.own_, rows, kWordsIn<Histogram>},
      {sampler.gathered_, rows * rank.group.size(), kWordsIn<Histogram>},
      {sampler.biases_, held.size(), kWordsIn<Bias>},
      {sampler.masks_, rows, net::MaskWordsOf(held).size()},
      {sampler.seen_, slots, held.size()}};
  for (const auto& buffer : buffers) {
    ASSIGN_OR_RETURN(buffer.view,
                     memory.Make(DType::kI32, buffer.rows, buffer.words));
  }
  return sampler;
}

bool Sampler::Accepts(const Chunk& chunk, int64_t vocabulary) {
  const auto known = [&](int32_t id) { return id >= 0 && id < vocabulary; };
  constexpr Range kAlternatives = {0, net::kMaxAlternatives + 1};
  if (std::ssize(chunk.targets) > chunk.size() ||
      !std::ranges::all_of(chunk.targets, known) ||
      !kAlternatives.Contains(chunk.alternatives) ||
      (!chunk.draws && (chunk.masked || chunk.draft != 0)) ||
      !Range{0, std::ssize(chunk.tokens) + 1}.Contains(chunk.draft) ||
      chunk.size() - chunk.first_draw() > 1 + net::kMaxDraftTokens)
    return false;
  if (!chunk.setup) return true;
  const SamplingParams& sampling = chunk.setup->settings.sampling;
  return std::ranges::all_of(chunk.setup->history.prompt, known) &&
         std::ranges::all_of(chunk.setup->history.output, known) &&
         std::ranges::all_of(sampling.stop_ids, known) &&
         std::ranges::all_of(sampling.bias, known,
                             &std::pair<int32_t, float>::first) &&
         kAlternatives.Contains(sampling.logprobs.value_or(0));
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

Sampler::Work Sampler::PlanWork(std::span<const LogitRow> rows) const {
  Work work;
  for (int32_t i = 0; i < std::ssize(rows); ++i) {
    if (const int alternatives = AlternativesOf(rows[i]); alternatives >= 0) {
      work.scores.push_back(
          {.row = i,
           .count = std::max(1, alternatives),
           .token = rows[i].draws()
                        ? -1 - static_cast<int32_t>(work.draws.size())
                        : rows[i].chunk->targets[rows[i].token]});
    }
    if (!rows[i].draws()) continue;
    Draw& draw = work.draws.emplace_back(
        MakeDraw(rows[i], Adjusts(rows[i]) ? room() + i : i));
    if (const auto filter =
            MakeFilter(*rows[i].sampling, draw, logits_.vocabulary)) {
      draw.filter = static_cast<int32_t>(work.filters.size());
      work.filters.push_back(*filter);
    }
  }
  return work;
}

void Sampler::SetHistory(int32_t slot, const History& history) {
  const Range held = logits_.held();
  std::vector<int32_t> seen(held.size());
  for (const int32_t id : history.prompt) {
    if (held.Contains(id)) seen[id - held.begin] = kInPrompt;
  }
  for (const int32_t id : history.output) {
    if (held.Contains(id)) seen[id - held.begin] += kInOutput;
  }
  rank_.backend.Upload(seen.data(), seen_.Rows({slot, slot + 1}));
}

void Sampler::Adjust(std::span<const LogitRow> rows) {
  std::vector<Adjustment> adjustments;
  std::vector<Bias> biases;
  const auto flush = [&] {
    if (adjustments.empty()) return;
    rank_.backend.Run(ops::Adjust{
        logits_.values, UploadRecords(rank_.backend, adjustments, adjustments_),
        UploadRecords(rank_.backend, biases, biases_), seen_, masks_,
        static_cast<int32_t>(logits_.first_id % net::kMaskWordBits)});
    adjustments.clear();
    biases.clear();
  };
  for (int32_t i = 0; i < std::ssize(rows); ++i) {
    if (!Adjusts(rows[i])) continue;
    const std::vector<Bias> own = BiasesOf(rows[i], logits_.held());
    // There is room for any one row's biases.
    if (std::ssize(biases) + std::ssize(own) > biases_.rows) flush();
    if (rows[i].mask != nullptr)
      rank_.backend.Upload(rows[i].mask->data(), masks_.Rows({i, i + 1}));
    const std::optional<Penalties>& given = rows[i].sampling->penalties;
    const Penalties penalties = given.value_or(Penalties());
    Adjustment& adjustment = adjustments.emplace_back(Adjustment{
        .from = i,
        .to = static_cast<int32_t>(room() + i),
        .first_bias = static_cast<int32_t>(biases.size()),
        .biases = static_cast<int32_t>(own.size()),
        .slot = given ? rows[i].chunk->slot : -1,
        .repetition = penalties.repetition > 0 ? penalties.repetition : 1,
        .frequency = penalties.frequency,
        .presence = penalties.presence,
        .masked = rows[i].mask != nullptr ? 1 : 0});
    for (const int32_t id : rows[i].draft) {
      if (logits_.held().Contains(id))
        adjustment.draft[adjustment.drafted++] =
            static_cast<int32_t>(id - logits_.first_id);
    }
    biases.insert(biases.end(), own.begin(), own.end());
  }
  flush();
}

absl::StatusOr<View> Sampler::MakeLists(const std::vector<ListQuery>& queries) {
  int32_t longest = 0;
  for (const ListQuery& query : queries)
    longest = std::max(longest, query.count);
  const View own = Own<TokenKey>(std::ssize(queries), 1 + longest);
  rank_.backend.Run(ops::FindLists{
      logits_, UploadRecords(rank_.backend, queries, queries_), drawn_, own});
  ASSIGN_OR_RETURN(const View gathered, Gather(own));
  const View lists = Reshape(lists_, own.rows, own.columns);
  rank_.backend.Run(ops::MergeLists{gathered, lists});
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
  rank_.backend.Run(ops::StartFilters{lists, settled});

  const View own = Own<Histogram>(settled.rows);
  for (const Weight weight : {Weight::kCount, Weight::kMass}) {
    if (std::none_of(filters.begin(), filters.end(), [&](const Filter& filter) {
          return filter.Searches(weight);
        }))
      continue;
    for (int digit = 0; digit < kDigits; ++digit) {
      rank_.backend.Run(
          ops::FillHistograms{logits_, settled, weight, digit, own});
      ASSIGN_OR_RETURN(const View gathered, Gather(own));
      rank_.backend.Run(ops::ChooseDigits{gathered, weight, digit, settled});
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
  rank_.backend.Run(ops::FindCandidates{logits_, draws, filters, own});
  ASSIGN_OR_RETURN(const View gathered, Gather(own));
  rank_.backend.Run(ops::PickTokens{gathered, draws, drawn_, last_tokens,
                                    logits_.held(), seen_});
  answers.candidates.resize(gathered.rows);
  rank_.backend.Download(gathered, answers.candidates.data());
  return absl::OkStatus();
}

absl::Status Sampler::Queue(std::span<const LogitRow> rows, View last_tokens,
                            Answers& answers) {
  Backend& backend = rank_.backend;
  const Work work = PlanWork(rows);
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
    rank_.backend.Run(
        ops::TallyUp{logits_, queries_.Rows({0, scores}), merged, own});
    ASSIGN_OR_RETURN(const View gathered, Gather(own));
    answers.lists.resize(merged.size() / kWordsIn<TokenKey>);
    backend.Download(merged, answers.lists.data());
    backend.Download(gathered, answers.tallies.data());
  }
  backend.Download(drawn_.Rows({0, std::ssize(answers.tokens)}),
                   answers.tokens.data());
  return absl::OkStatus();
}

// NaN is never a candidate, and infinity always wins.
bool Sampler::Answers::IsDrawFinite(size_t draw) const {
  float best = -kMaxLogit;
  for (size_t i = draw; i < candidates.size(); i += tokens.size()) {
    if (candidates[i].token >= 0) best = std::max(best, candidates[i].score);
  }
  return IsFinite(best);
}

ScoredToken Sampler::Answers::Score(int64_t query, ChunkResult& result) const {
  const int64_t count = std::ssize(scores);
  Tally sum = {};
  for (int64_t part = query; part < std::ssize(tallies); part += count)
    sum = {sum.mass + tallies[part].mass, sum.ahead + tallies[part].ahead};
  const size_t length = lists.size() / count;
  const std::span list = std::span(lists).subspan(query * length, length);
  if (!IsFinite(LogitOf(list[1]))) result.not_finite = true;
  return ScoreOf(list, sum, AlternativesOf(rows[scores[query].row]));
}

void Sampler::Answers::WriteResults() const {
  size_t draws = 0;
  int64_t queries = 0;
  bool stands = false;
  for (const LogitRow& row : rows) {
    ChunkResult& result = *row.result;
    const int64_t query = AlternativesOf(row) >= 0 ? queries++ : -1;
    if (!row.draws()) {
      result.target_scores.push_back(Score(query, result));
      continue;
    }
    const size_t draw = draws++;
    stands = row.draft.empty() || (stands && !result.not_finite &&
                                   tokens[draw - 1] == FollowsOf(row));
    if (!stands) continue;
    if (!IsDrawFinite(draw)) result.not_finite = true;
    result.tokens.push_back(tokens[draw]);
    if (query >= 0) result.token_scores.push_back(Score(query, result));
  }
}

}  // namespace anyshard::runner
