// The choice of experts, by one warp for each token.

#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/launchers.h"
#include "kernels/cuda/reduce.cuh"

namespace anyshard::cuda {
namespace {

// Sorts by merit, and then by falling index. Never zero.
using Standing = uint64_t;
constexpr Standing kIndexMask = 0xFFFF;
constexpr Standing kEligible = Standing{1} << 48;
static_assert(model::kMaxExperts < kIndexMask);

__device__ __forceinline__ Standing StandingOf(float merit, int index) {
  return Standing{Ordered(merit)} << 16 | (kIndexMask - index);
}

__device__ __forceinline__ int IndexOf(Standing standing) {
  return static_cast<int>(kIndexMask - (standing & kIndexMask));
}

// Each lane fills, and here reads, only its own entries.
__device__ __forceinline__ void Score(bool sigmoid, const float* logits,
                                      int experts, float* scores) {
  if (sigmoid) {
    for (int i = Lane(); i < experts; i += kLanes)
      scores[i] = Sigmoid(logits[i]);
    return;
  }
  float peak = -kInfinity, sum = 0;
  for (int i = Lane(); i < experts; i += kLanes) peak = fmaxf(peak, logits[i]);
  peak = WarpReduce(peak, Larger());
  for (int i = Lane(); i < experts; i += kLanes)
    sum += scores[i] = expf(logits[i] - peak);
  sum = WarpReduce(sum, Plus());
  for (int i = Lane(); i < experts; i += kLanes) scores[i] /= sum;
}

// Puts the experts of the best groups ahead of all others.
template <typename Merit>
__device__ __forceinline__ void KeepGroups(const model::RouterSpec& router,
                                           int experts, Merit merit,
                                           Standing* standings,
                                           Standing* ratings) {
  const int groups = static_cast<int>(router.groups), size = experts / groups;
  // Lanes start at different places of their groups, and so in different banks.
  const auto member = [&](int group, int i) {
    return group * size + (i + group) % size;
  };
  for (int group = Lane(); group < groups; group += kLanes) {
    Standing best = 0, second = 0;
    for (int i = 0; i < size; ++i) {
      const Standing next = standings[member(group, i)];
      second = max(second, min(best, next));
      best = max(best, next);
    }
    ratings[group] = StandingOf(
        merit(IndexOf(best)) + (size > 1 ? merit(IndexOf(second)) : 0), group);
  }
  __syncwarp();
  for (int group = Lane(); group < groups; group += kLanes) {
    int ahead = 0;
    for (int other = 0; other < groups; ++other)
      ahead += ratings[other] > ratings[group];
    if (ahead >= router.kept_groups) continue;
    for (int i = 0; i < size; ++i) standings[member(group, i)] |= kEligible;
  }
  __syncwarp();
}

__global__ void RouteKernel(model::RouterSpec router, View logits, View bias,
                            View chosen, View weights) {
  const int experts = static_cast<int>(logits.columns);
  Standing* standings = DynamicShared<Standing>();
  Standing* ratings = standings + experts;
  auto* scores = reinterpret_cast<float*>(ratings + router.groups);
  const float* biases = Row(bias, 0);
  const auto merit = [&](int i) {
    return biases != nullptr ? scores[i] + biases[i] : scores[i];
  };

  Score(router.sigmoid, Row(logits, blockIdx.x), experts, scores);
  for (int i = Lane(); i < experts; i += kLanes)
    standings[i] = StandingOf(merit(i), i);
  __syncwarp();
  if (router.kept_groups < router.groups)
    KeepGroups(router, experts, merit, standings, ratings);

  int32_t* order = Row<int32_t>(chosen, blockIdx.x);
  Standing last = ~Standing{0};
  float total = 0;
  for (int place = 0; place < router.chosen; ++place) {
    Standing best = 0;
    for (int i = Lane(); i < experts; i += kLanes) {
      if (standings[i] < last) best = max(best, standings[i]);
    }
    last = WarpReduce(best, Larger());
    total += scores[IndexOf(last)];
    if (place % kLanes == Lane()) order[place] = IndexOf(last);
  }
  const float divisor = router.normalize ? total + 1e-20F : 1;
  for (int place = Lane(); place < router.chosen; place += kLanes)
    Row(weights, blockIdx.x)[place] =
        scores[order[place]] / divisor * router.scale;
}

}  // namespace

cudaError_t Enqueue(const Queue& queue, const ops::Route& args) {
  const size_t bytes =
      (args.logits.columns + args.router.groups) * sizeof(Standing) +
      args.logits.columns * sizeof(float);
  return Launch(
      RouteKernel,
      {Extent(args.logits.columns > 0 ? args.logits.rows : 0), kLanes, bytes},
      queue.stream, args.router, args.logits, args.bias, args.experts,
      args.weights);
}

}  // namespace anyshard::cuda
