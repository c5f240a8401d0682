#include "tests/kernels/cuda/intrinsics_kernels.h"

#include "kernels/cuda/intrinsics.cuh"
#include "kernels/cuda/launch.h"

namespace anyshard::cuda {
namespace {

// Sixteen lines of two 16-byte halves.
struct Tile {
  uint4 lines[16][2];
};

template <typename T, typename Sum>
__global__ void MultiplyTileKernel(Feed feed, const uint32_t* a,
                                   const uint32_t* b, Sum* d) {
  const int lane = threadIdx.x;
  const int g = lane / 4;
  const int t = lane % 4;
  Tile& left = StaticShared<Tile, 0>();
  Tile& right = StaticShared<Tile, 1>();
  left.lines[lane / 2][lane % 2] =
      LoadStreaming(reinterpret_cast<const uint4*>(a) + lane);
  right.lines[lane / 2][lane % 2] =
      LoadStreaming(reinterpret_cast<const uint4*>(b) + lane);
  __syncwarp();

  uint32_t a_fragment[4];
  uint32_t b_fragments[4];
  if (feed == Feed::kByHand) {
    for (int i = 0; i < 4; ++i) {
      a_fragment[i] = a[(g + 8 * (i % 2)) * 8 + t + 4 * (i / 2)];
      b_fragments[i] = b[(g + 8 * (i / 2)) * 8 + t + 4 * (i % 2)];
    }
  } else {
    LoadMatrices(a_fragment, &left.lines[lane % 16][lane / 16]);
    uint32_t pair[2];
    if (feed == Feed::kTransposed) {
      LoadMatricesTransposed(b_fragments, &right.lines[lane % 16][lane / 16]);
      LoadMatricesTransposed(pair, &right.lines[lane % 16][1]);
    } else {
      LoadMatrices(b_fragments,
                   &right.lines[lane / 16 * 8 + lane % 8][lane / 8 % 2]);
      LoadMatrices(pair, &right.lines[8 + lane % 8][lane / 8 % 2]);
    }
    if (pair[0] != b_fragments[2] || pair[1] != b_fragments[3]) __trap();
  }

  for (int side = 0; side < 2; ++side) {
    Sum* corner = d + g * 16 + side * 8 + 2 * t;
    Sum sums[4] = {corner[0], corner[1], corner[128], corner[129]};
    if constexpr (std::is_same_v<T, int8_t>) {
      MmaInt8(sums, a_fragment, b_fragments[2 * side],
              b_fragments[2 * side + 1]);
    } else {
      Mma<T>(sums, a_fragment, b_fragments[2 * side],
             b_fragments[2 * side + 1]);
    }
    for (int i = 0; i < 4; ++i) corner[i / 2 * 128 + i % 2] = sums[i];
  }
}

__global__ void CopyKernel(const uint32_t* in, int valid, uint32_t* out) {
  const int i = threadIdx.x;
  uint32_t* shared = DynamicShared<uint32_t>();
  CopyAsync<4>(shared + i, in + i, i < valid);
  CommitCopies();
  if (i % 2 == 0) CopyAsync<8>(shared + 32 + i, in + i, i < valid);
  CommitCopies();
  if (i % 4 == 0) CopyAsync<16>(shared + 64 + i, in + i, i < valid);
  CommitCopies();
  WaitForCopies<2>();
  out[i] = shared[i];
  WaitForCopies<0>();
  __syncthreads();
  out[32 + i] = shared[32 + i];
  out[64 + i] = shared[64 + i];
}

__global__ void Exp2Kernel(const float* in, float* out) {
  out[threadIdx.x] = FastExp2(in[threadIdx.x]);
}

__global__ void WarpKernel(int* out) {
  constexpr unsigned kAll = 0xffffffff;
  const int lane = threadIdx.x;
  const int value = 100 + lane;
  out += lane * kWarpResults;
  out[0] = __shfl_sync(kAll, value, 37);
  out[1] = __shfl_sync(kAll, value, 3, 8);
  out[2] = __shfl_up_sync(kAll, value, 3, 16);
  out[3] = __shfl_down_sync(kAll, value, 3, 16);
  out[4] = static_cast<int>(__shfl_xor_sync(kAll, value + 0.5, 5));
  out[5] = __shfl_xor_sync(kAll, value, 8, 8);
  out[6] = static_cast<int>(__ballot_sync(kAll, lane % 4 == 1));
  out[7] = static_cast<int>(__match_any_sync(kAll, lane / 8));
  out[8] = __reduce_min_sync(kAll, 5 - lane);
  out[9] = __reduce_add_sync(lane < 16 ? 0xffff : 0xffff0000, value);
  out[10] = __syncthreads_count(lane < 7);
  out[11] = 2 * __all_sync(kAll, lane != 9) + __any_sync(kAll, lane == 9);
}

template <typename T, typename Sum>
cudaError_t LaunchTile(Feed feed, const void* a, const void* b, void* d) {
  return Launch(MultiplyTileKernel<T, Sum>, {1, 32}, nullptr, feed,
                static_cast<const uint32_t*>(a),
                static_cast<const uint32_t*>(b), static_cast<Sum*>(d));
}

}  // namespace

cudaError_t MultiplyTile(Element element, Feed feed, const void* a,
                         const void* b, void* d) {
  if (element == Element::kInt8)
    return LaunchTile<int8_t, int32_t>(feed, a, b, d);
  if (element == Element::kF16) return LaunchTile<__half, float>(feed, a, b, d);
  return LaunchTile<__nv_bfloat16, float>(feed, a, b, d);
}

cudaError_t CopyThroughShared(const uint32_t* in, int valid, uint32_t* out) {
  // More than a kernel gets without asking.
  return Launch(CopyKernel, {1, 32, 64 << 10}, nullptr, in, valid, out);
}

cudaError_t Exp2(const float* in, float* out) {
  return Launch(Exp2Kernel, {1, 128}, nullptr, in, out);
}

cudaError_t UseWarpFunctions(int* out) {
  return Launch(WarpKernel, {1, 32}, nullptr, out);
}

}  // namespace anyshard::cuda
