// All heads share each cached vector, so both halves of latent attention are
// real matmuls, and use those kernels: first a token's queries are the panel
// and cached vectors its inputs, then a strip of those vectors is the panel and
// each head's weights are the inputs. A page is [place][channel].

#include "kernels/cpu/cpu_latent.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>
#include <vector>

#include "common/base/status.h"
#include "common/model/limits.h"
#include "kernels/cache_reading.h"
#include "kernels/cpu/order.h"
#include "kernels/cpu/scratch.h"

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
  const int32_t* pages;
};

void ListTokens(View chunks, View pages, std::vector<Token>& tokens) {
  tokens.clear();
  for (int64_t c = 0; c < chunks.rows; ++c) {
    const ChunkInfo& chunk = chunks.Record<ChunkInfo>(c);
    for (int64_t i = 0; i < chunk.tokens; ++i)
      tokens.push_back({chunk.first_token + i, chunk.position + i,
                        pages.Row<int32_t>(chunk.page_table)});
  }
}

std::byte* VectorAt(CacheView cache, int64_t page, int64_t place) {
  const int64_t element =
      page * cache.stride + place * (cache.columns / model::kPageTokens);
  return static_cast<std::byte*>(cache.address) + element * SizeOf(cache.dtype);
}

// Turns the pools at the start of `list` into their positions. The rest of its
// `count` entries take the unfinished pool, up to `last`.
void ListPositions(int64_t pool, int64_t last, int64_t count, int32_t* list) {
  if (pool == 1) return;
  for (int64_t i = count - 1; i >= 0; --i) {
    const int64_t own =
        i / pool < count / pool ? list[i / pool] : (last + 1) / pool;
    const int64_t position = own * pool + i % pool;
    list[i] = static_cast<int32_t>(position <= last ? position : -1);
  }
}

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
    Start(args.cache, heads.size(), /*pool=*/1);
    PutQueries(args.queries.Row<float>(token.row) + heads.begin * rank,
               {0, rank});
    PutQueries(args.rope_queries.Row<float>(token.row) + heads.begin * rope,
               {rank, rank + rope});
    const int32_t* list =
        args.selected ? args.selected.Row<int32_t>(token.row) : nullptr;
    const int64_t count =
        list != nullptr
            ? std::find(list, list + args.selected.columns, -1) - list
            : token.position + 1;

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
          Score(token, list, {first, std::min(count, first + kSegmentTokens)});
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
      const float factor = cache_scale / wholes[h].total;
      kernels_.gate(Activation::kNone, &factor, /*shared=*/true, rank,
                    out + h * rank);
    }
  }

  // Fills the indexer's `scores` at `positions`. Only their order counts, so
  // the cache's scale is left out.
  void Index(const ops::Select& args, const Token& token, Range positions,
             float* scores) {
    std::fill(scores + positions.begin, scores + positions.end, 0.0F);
    for (int64_t head = 0; head < args.weights.columns; head += kPanelRows) {
      Start(args.cache,
            std::min<int64_t>(kPanelRows, args.weights.columns - head),
            args.pool);
      PutQueries(args.queries.Row<float>(token.row) + head * channels_,
                 {0, channels_});
      const float* weights = args.weights.Row<float>(token.row) + head;
      for (int64_t first = positions.begin; first < positions.end;
           first += kSegmentTokens) {
        const float* dots =
            Score(token, nullptr,
                  positions.Intersect({first, first + kSegmentTokens}));
        for (int64_t j = 0; j < length_; ++j)
          scores[first + j] +=
              kernels_.rectified_dot(dots + j * heads_, weights, heads_);
      }
    }
  }

  // Lists the `count` best of more than that many positions.
  void Choose(const float* scores, int64_t positions, int64_t count,
              int32_t* out) {
    auto* orders = blends_.Take<uint32_t>(positions);
    std::transform(scores, scores + positions, orders, OrderOf);
    std::nth_element(orders, orders + count - 1, orders + positions,
                     std::greater());
    const uint32_t cut = orders[count - 1];
    int64_t ties = std::count(orders, orders + count, cut);
    for (int32_t position = 0; position < positions; ++position) {
      const uint32_t order = OrderOf(scores[position]);
      if (order > cut || (order == cut && ties-- > 0)) *out++ = position;
    }
  }

 private:
  void Start(CacheView cache, int64_t heads, int64_t pool) {
    cache_ = cache;
    pool_ = pool;
    channels_ = pool * cache.columns / model::kPageTokens;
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

  // Takes up a segment: `span` of `list`, or of all vectors if that is null.
  // Returns its dot products, [vector][head].
  const float* Score(const Token& token, const int32_t* list, Range span) {
    length_ = span.size();
    for (int64_t j = 0; j < length_; ++j) {
      const int64_t position =
          list != nullptr ? list[span.begin + j] : (span.begin + j) * pool_;
      vectors_[j] = VectorAt(cache_, token.pages[position / model::kPageTokens],
                             position % model::kPageTokens);
    }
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
        kernels_.widen(vectors_[first + j], cache_.dtype, channels_,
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
    const bool widen = cache_.dtype == DType::kE4M3;
    PackedMatrix strip(quant::FormatOf(widen ? DType::kF32 : cache_.dtype),
                       channels.size(), length_);
    strip.data = strip_.Take<std::byte>(strip.bytes());
    const Range bytes = channels.Scaled(SizeOf(cache_.dtype));
    for (int64_t j = 0; j < length_; ++j) {
      const std::byte* from = vectors_[j] + bytes.begin;
      if (widen) {
        kernels_.widen(
            from, cache_.dtype, channels.size(),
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
  CacheView cache_;
  int64_t pool_ = 1;  // Tokens for each vector.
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
    const int64_t slot = *args.slots.Row<int32_t>(t) + 1 - args.pool;
    if (slot % args.pool != 0) return;
    kernels_.narrow(args.x.Row<float>(t), args.x.columns, args.cache.dtype,
                    args.cache_scale,
                    VectorAt(args.cache, slot / model::kPageTokens,
                             slot % model::kPageTokens));
  });
}

void Latent::Run(const ops::Select& args) {
  const int64_t count = args.out.columns;
  if (count == 0) return;
  ListTokens(args.chunks, args.pages, state_->tokens);
  // Early tokens keep all their positions, unscored.
  std::erase_if(state_->tokens, [&](const Token& token) {
    if (token.position >= count) return false;
    int32_t* out = args.out.Row<int32_t>(token.row);
    std::iota(out, out + token.position + 1, 0);
    std::fill(out + token.position + 1, out + count, -1);
    return true;
  });
  const auto keys_of = [&](const Token& token) {
    return (token.position + 1) / args.pool;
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
      int32_t* out = args.out.Row<int32_t>(tokens[t].row);
      state_->groups[thread].Choose(args.scores.Row<float>(t),
                                    keys_of(tokens[t]), count / args.pool, out);
      ListPositions(args.pool, tokens[t].position, count, out);
    });
  }
}

void Latent::Run(const ops::LatentAttention& args) {
  ListTokens(args.chunks, args.pages, state_->tokens);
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
