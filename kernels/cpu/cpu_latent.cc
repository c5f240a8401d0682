// All heads share each cached vector, so both halves of latent attention are
// real matmuls, and use those kernels: first a token's queries are the panel
// and cached vectors its inputs, then a strip of those vectors is the panel and
// each head's weights are the inputs. A page is [place][channel].

#include "kernels/cpu/cpu_latent.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <vector>

#include "common/base/status.h"
#include "common/model/limits.h"
#include "kernels/cache_reading.h"
#include "kernels/cpu/order.h"
#include "kernels/cpu/scratch.h"
#include "kernels/selection.h"

namespace anyshard::cpu {
namespace {

// Cached vectors are widened this many at a time, and stay in the first cache.
constexpr int64_t kWidenedVectors = 6;
// The positions that one thread scores for the indexer.
constexpr int64_t kIndexedPositions = 4 * int64_t{kSegmentTokens};
// Fewer heads than this would leave lanes idle.
constexpr int64_t kMinHeads = 16;

struct Token {
  int64_t row;
  int64_t position;
  int64_t page_table;
};

void ListTokens(View chunks, std::vector<Token>& tokens) {
  tokens.clear();
  for (int64_t c = 0; c < chunks.rows; ++c) {
    const ChunkInfo& chunk = chunks.Record<ChunkInfo>(c);
    for (int64_t i = 0; i < chunk.tokens; ++i)
      tokens.push_back(
          {chunk.first_token + i, chunk.position + i, chunk.page_table});
  }
}

std::byte* VectorAt(CacheView cache, int64_t page, int64_t place) {
  const int64_t element =
      page * cache.stride + place * (cache.columns / model::kPageTokens);
  return static_cast<std::byte*>(cache.address) + element * SizeOf(cache.dtype);
}

// That of the pool `index` of the token's sequence.
const std::byte* VectorOf(CacheView cache, View pages, const Token& token,
                          int64_t index, int64_t pool) {
  const int64_t position = PositionOfPool(index, pool);
  return VectorAt(
      cache,
      *pages.Row<int32_t>(token.page_table + position / model::kPageTokens),
      position % model::kPageTokens);
}

Selection SelectionOf(const ops::Select& args, const Token& token) {
  return {args, static_cast<int>(token.position),
          args.among.Row<int32_t>(token.row)};
}

// The vectors that a token attends to: first those that are listed or
// summaries, and then a run of positions.
class Seen {
 public:
  Seen(const ops::LatentAttention& args, const Token& token)
      : args_(args),
        token_(token),
        list_(args.selected.Row<int32_t>(token.row)) {
    const int64_t end = token.position + 1;
    if (list_ != nullptr) {
      listed_ = std::find(list_, list_ + args.selected.columns, -1) - list_;
    } else if (args.summaries.cache) {
      listed_ = end / args.summaries.pool;
    }
    if (list_ == nullptr || args.summaries.cache)
      run_ = {args.window > 0 ? std::max<int64_t>(0, end - args.window) : 0,
              end};
  }

  int64_t size() const { return listed_ + run_.size(); }

  const std::byte* operator()(int64_t i) const {
    if (i >= listed_)
      return VectorOf(args_.cache, args_.pages, token_,
                      run_.begin + i - listed_, 1);
    const int64_t index = list_ != nullptr ? list_[i] : i;
    const auto& [cache, pages, pool] = args_.summaries;
    return cache ? VectorOf(cache, pages, token_, index, pool)
                 : VectorOf(args_.cache, args_.pages, token_, index, 1);
  }

 private:
  const ops::LatentAttention& args_;
  const Token& token_;
  const int32_t* const list_;
  int64_t listed_ = 0;
  Range run_;
};

// One thread's work on a token, at most kPanelRows of its heads, and a segment
// of cached vectors at a time.
class HeadGroup {
 public:
  explicit HeadGroup(const KernelSet& kernels) : kernels_(kernels) {}

  void Attend(const ops::LatentAttention& args, const Token& token,
              Range heads) {
    const int64_t rank = args.queries.columns / args.heads;
    const int64_t rope = args.rope_queries.columns / args.heads;
    const float cache_scale = ReadingScales(args.cache, {args.cache_scale}).key;
    const float scale = args.scale * cache_scale;
    Start(args.cache.dtype, heads.size(), rank + rope);
    PutQueries(args.queries.Row<float>(token.row) + heads.begin * rank,
               {0, rank});
    PutQueries(args.rope_queries.Row<float>(token.row) + heads.begin * rope,
               {rank, rank + rope});
    const Seen seen(args, token);
    const int64_t count = seen.size();

    float* out = args.out.Row<float>(token.row) + heads.begin * rank;
    // A line more keeps the heads in different cache sets.
    constexpr int64_t kPitch = kSegmentTokens + 16;
    float* weights = weights_.Take(heads_ * kPitch);
    const int64_t pitch = RoundUp(rank, kPanelRows);
    float* blends = blends_.Take(heads_ * pitch);
    Operand operands[kPanelRows];
    for (int64_t h = 0; h < heads_; ++h)
      operands[h] = {h * kPitch * int64_t{sizeof(float)}, h * pitch};
    Softmax wholes[kPanelRows];
    for (int64_t first = 0; first < count; first += kSegmentTokens) {
      const float* scores =
          Score(seen, {first, std::min(count, first + kSegmentTokens)});
      for (int64_t j = 0; j < length_; ++j) {
        for (int64_t h = 0; h < heads_; ++h)
          weights[h * kPitch + j] = scores[j * heads_ + h];
      }
      Softmax parts[kPanelRows];
      for (int64_t h = 0; h < heads_; ++h)
        parts[h] =
            kernels_.exponentiate(weights + h * kPitch, {0, length_}, scale);
      for (int64_t channel = 0; channel < rank; channel += kPanelRows) {
        Blend({channel, std::min(rank, channel + kPanelRows)},
              {operands, operands + heads_}, weights, blends + channel);
      }
      for (int64_t h = 0; h < heads_; ++h)
        kernels_.merge(parts[h], blends + h * pitch, scale, rank, wholes[h],
                       out + h * rank);
    }
    for (int64_t h = 0; h < heads_; ++h) {
      if (args.sinks)
        AddSink(kernels_, args.sinks.Row<float>(0)[heads.begin + h], scale,
                rank, wholes[h], out + h * rank);
      const float factor = cache_scale / wholes[h].total;
      kernels_.gate(Activation::kNone, &factor, /*shared=*/true, rank,
                    out + h * rank);
    }
  }

  // Fills `span` of the indexer's `scores`. Only their order counts, so the
  // cache's scale is left out.
  void Index(const ops::Select& args, const Token& token, Range span,
             float* scores) {
    static constexpr auto kOnes = [] {
      std::array<float, kPanelRows> ones;
      ones.fill(1);
      return ones;
    }();
    const Selection selection = SelectionOf(args, token);
    const auto key = [&](int64_t i) {
      return VectorOf(args.cache, args.pages, token,
                      selection.KeyAt(static_cast<int>(i)), args.pool);
    };
    const int64_t heads = args.queries.columns / args.dim();
    std::fill(scores + span.begin, scores + span.end, 0.0F);
    for (int64_t head = 0; head < heads; head += kPanelRows) {
      Start(args.cache.dtype, std::min<int64_t>(kPanelRows, heads - head),
            args.dim());
      PutQueries(args.queries.Row<float>(token.row) + head * channels_,
                 {0, channels_});
      const float* weights = args.weights
                                 ? args.weights.Row<float>(token.row) + head
                                 : kOnes.data();
      for (int64_t first = span.begin; first < span.end;
           first += kSegmentTokens) {
        const float* dots =
            Score(key, span.Intersect({first, first + kSegmentTokens}));
        for (int64_t j = 0; j < length_; ++j)
          scores[first + j] +=
              args.rectifies
                  ? kernels_.rectified_dot(dots + j * heads_, weights, heads_)
                  : dots[j];
      }
    }
  }

  // Fills the list of a token that does not keep all.
  void Choose(const ops::Select& args, const Token& token,
              const float* scores) {
    const Selection selection = SelectionOf(args, token);
    const int units = selection.contenders();
    const int places = selection.places();
    int32_t* const list = args.out.Row<int32_t>(token.row);
    for (int i = places * selection.span(); i < args.out.columns; ++i)
      list[i] = selection.LastEntry(i);
    if (places == 0) return;

    auto* orders = weights_.Take<uint32_t>(units);
    std::fill_n(orders, units, 0);
    for (int unit = 0; unit < units; ++unit) {
      for (int64_t i = 0; i < args.block; ++i)
        orders[unit] = std::max(orders[unit], OrderOf(*scores++));
    }
    auto* best = blends_.Take<uint32_t>(units);
    std::copy_n(orders, units, best);
    std::nth_element(best, best + places - 1, best + units, std::greater());
    const uint32_t cut = best[places - 1];
    int64_t ties = std::count(best, best + places, cut);
    int32_t* next = list;
    for (int unit = 0; unit < units; ++unit) {
      if (orders[unit] < cut || (orders[unit] == cut && ties-- <= 0)) continue;
      for (int i = 0; i < selection.span(); ++i)
        *next++ = selection.Entry(unit, i);
    }
  }

 private:
  void Start(DType dtype, int64_t heads, int64_t channels) {
    dtype_ = dtype;
    channels_ = channels;
    heads_ = heads;
    panel_ =
        queries_.Take(channels_ * heads + kPanelSlack / int64_t{sizeof(float)});
  }

  // From dense [head][channel].
  void PutQueries(const float* queries, Range channels) {
    for (int64_t i = 0; i < channels.size(); ++i) {
      for (int64_t h = 0; h < heads_; ++h)
        panel_[(channels.begin + i) * heads_ + h] =
            queries[h * channels.size() + i];
    }
  }

  // Takes up a segment: `span` of the vectors that `vector_at` gives. Returns
  // its dot products, [vector][head].
  template <typename VectorAtIndex>
  const float* Score(const VectorAtIndex& vector_at, Range span) {
    length_ = span.size();
    for (int64_t j = 0; j < length_; ++j)
      vectors_[j] = vector_at(span.begin + j);
    PackedMatrix queries(quant::WeightFormat::kF32, heads_, channels_);
    queries.data = reinterpret_cast<std::byte*>(panel_);
    const MatMulKernel kernel =
        kernels_.matmul(queries.format, /*narrow=*/false);
    float* widened = strip_.Take(kWidenedVectors * channels_);
    float* dots = dots_.Take(length_ * heads_);
    Operand operands[kWidenedVectors];
    for (int64_t first = 0; first < length_; first += kWidenedVectors) {
      const int64_t count = std::min(kWidenedVectors, length_ - first);
      for (int64_t j = 0; j < count; ++j) {
        kernels_.widen(vectors_[first + j], dtype_, channels_,
                       widened + j * channels_);
        operands[j] = {j * channels_ * int64_t{sizeof(float)},
                       (first + j) * heads_};
      }
      kernel.run({.weights = &queries,
                  .inputs = reinterpret_cast<const std::byte*>(widened),
                  .operands = {operands, operands + count},
                  .out = dots});
    }
    return dots;
  }

  // Sums `channels` of the segment's vectors under each head's weights.
  void Blend(Range channels, std::span<const Operand> heads,
             const float* weights, float* out) {
    // Products take FP8 weights only in a packing of their own.
    const bool widen = dtype_ == DType::kE4M3;
    PackedMatrix strip(quant::FormatOf(widen ? DType::kF32 : dtype_),
                       channels.size(), length_);
    strip.data = strip_.Take<std::byte>(strip.bytes());
    const Range bytes = channels.Scaled(SizeOf(dtype_));
    for (int64_t j = 0; j < length_; ++j) {
      const std::byte* from = vectors_[j] + bytes.begin;
      if (widen) {
        kernels_.widen(
            from, dtype_, channels.size(),
            reinterpret_cast<float*>(strip.data) + j * channels.size());
      } else {
        std::memcpy(strip.data + j * bytes.size(), from, bytes.size());
      }
    }
    kernels_.matmul(strip.format, /*narrow=*/false)
        .run({.weights = &strip,
              .inputs = reinterpret_cast<const std::byte*>(weights),
              .operands = heads,
              .out = out});
  }

  const KernelSet& kernels_;
  DType dtype_ = DType::kF32;  // Of the cache.
  int64_t channels_ = 0;
  int64_t heads_ = 0;
  float* panel_ = nullptr;  // Of queries.
  int64_t length_ = 0;      // Of the segment.
  const std::byte* vectors_[kSegmentTokens] = {};
  Scratch queries_, strip_, dots_, weights_, blends_;
};

}  // namespace

struct Latent::State {
  std::vector<HeadGroup> groups;  // For each thread.
  std::vector<Token> tokens;
};

Latent::Latent(const KernelSet& kernels, ThreadPool& pool)
    : kernels_(kernels),
      pool_(pool),
      state_(new State{.groups =
                           std::vector(pool.threads(), HeadGroup(kernels))}) {}

Latent::~Latent() = default;

void Latent::Run(const ops::Store& args) {
  pool_.For(args.x.rows, args.x.columns, [&](int64_t t, int) {
    const int64_t room = RoomOfPool(args.pool);
    const int64_t slot = *args.slots.Row<int32_t>(t) + 1 - room;
    if (slot % room != 0) return;
    kernels_.narrow(args.x.Row<float>(t), args.x.columns, args.cache.dtype,
                    args.cache_scale,
                    VectorAt(args.cache, slot / model::kPageTokens,
                             slot % model::kPageTokens));
  });
}

void Latent::Run(const ops::Select& args) {
  const int64_t count = args.out.columns;
  if (count == 0) return;
  ListTokens(args.chunks, state_->tokens);
  // Early tokens keep all their positions, unscored.
  std::erase_if(state_->tokens, [&](const Token& token) {
    const Selection selection = SelectionOf(args, token);
    if (!selection.keeps_all()) return false;
    int32_t* out = args.out.Row<int32_t>(token.row);
    for (int i = 0; i < count; ++i) out[i] = selection.EntryOfAll(i);
    return true;
  });
  const auto keys_of = [&](const Token& token) -> int64_t {
    return SelectionOf(args, token).scored();
  };
  ANYSHARD_CHECK(state_->tokens.empty() || args.scores.rows > 0);
  for (int64_t first = 0; first < std::ssize(state_->tokens);
       first += args.scores.rows) {
    const Token* tokens = &state_->tokens[first];
    const int64_t turn =
        std::min(args.scores.rows, std::ssize(state_->tokens) - first);
    int64_t longest = 0;
    for (int64_t t = 0; t < turn; ++t)
      longest = std::max(longest, keys_of(tokens[t]));
    const int64_t runs = CeilDiv(longest, kIndexedPositions);
    pool_.For(turn * runs,
              std::min(longest, kIndexedPositions) * args.queries.columns,
              [&](int64_t i, int thread) {
                const Token& token = tokens[i / runs];
                const Range positions = Range{i % runs, i % runs + 1}
                                            .Scaled(kIndexedPositions)
                                            .Intersect({0, keys_of(token)});
                if (!positions.empty())
                  state_->groups[thread].Index(
                      args, token, positions, args.scores.Row<float>(i / runs));
              });
    pool_.For(turn, longest, [&](int64_t t, int thread) {
      state_->groups[thread].Choose(args, tokens[t], args.scores.Row<float>(t));
    });
  }
}

void Latent::Run(const ops::LatentAttention& args) {
  ListTokens(args.chunks, state_->tokens);
  const int64_t tokens = std::ssize(state_->tokens);
  int64_t size = kPanelRows;
  while (size > kMinHeads &&
         tokens * CeilDiv(args.heads, size) < pool_.threads())
    size /= 2;
  const int64_t groups = CeilDiv(args.heads, size);
  pool_.For(tokens * groups, args.cache.columns * std::min(size, args.heads),
            [&](int64_t i, int thread) {
              state_->groups[thread].Attend(
                  args, state_->tokens[i / groups],
                  Range{i % groups, i % groups + 1}.Scaled(size).Intersect(
                      {0, args.heads}));
            });
}

}  // namespace anyshard::cpu
