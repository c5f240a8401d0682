// The instructions that lanes of a warp execute together. The layouts are those
// of the PTX ISA's sections on mma.m16n8k16, mma.m16n8k32 and ldmatrix, in
// which a lane has a group, lane / 4, and a place in that group, lane % 4.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <emulated_thread.h>

#include <algorithm>
#include <bit>

namespace anyshard::emulator {
namespace {

struct Scalar {
  uint64_t in;
  int source;
  uint64_t out;
};

template <typename Operands, typename Function>
void ForEachLane(void* const* operands, uint32_t mask, Function function) {
  for (; mask != 0; mask &= mask - 1) {
    const int lane = std::countr_zero(mask);
    function(lane, *static_cast<Operands*>(operands[lane]));
  }
}

void ExecuteShuffle(void* const* operands, uint32_t mask) {
  ForEachLane<Scalar>(operands, mask, [&](int lane, Scalar& own) {
    if ((mask >> own.source & 1) == 0) {
      Fault(cudaErrorLaunchFailure,
            "lane %d shuffles from lane %d, but only lanes 0x%08x take part",
            lane, own.source, mask);
    }
    own.out = static_cast<Scalar*>(operands[own.source])->in;
  });
}

void ExecuteMatch(void* const* operands, uint32_t mask) {
  ForEachLane<Scalar>(operands, mask, [&](int, Scalar& own) {
    ForEachLane<Scalar>(operands, mask, [&](int lane, const Scalar& other) {
      own.out |= uint64_t{own.in == other.in} << lane;
    });
  });
}

template <Reduction kReduction>
void ExecuteReduction(void* const* operands, uint32_t mask) {
  int64_t total = static_cast<Scalar*>(operands[std::countr_zero(mask)])->in;
  ForEachLane<Scalar>(operands, mask & (mask - 1), [&](int, const Scalar& own) {
    const int64_t value = own.in;
    if (kReduction == Reduction::kSum) total += value;
    if (kReduction == Reduction::kMin) total = std::min(total, value);
    if (kReduction == Reduction::kMax) total = std::max(total, value);
    if (kReduction == Reduction::kAnd) total &= value;
    if (kReduction == Reduction::kOr) total |= value;
    if (kReduction == Reduction::kXor) total ^= value;
  });
  ForEachLane<Scalar>(operands, mask,
                      [&](int, Scalar& own) { own.out = total; });
}

uint64_t JoinWithScalar(const WarpInstruction& instruction, uint32_t mask,
                        uint64_t value, int source = 0) {
  Scalar operands = {value, source, 0};
  JoinWarp(instruction, mask, &operands);
  return operands.out;
}

// How a tensor core rounds is unspecified. Like the known ones, this keeps
// products exact and rounds their sum toward zero.
template <typename Format>
struct FloatMma {
  static constexpr int kPerRegister = 2;
  static double Element(uint32_t word, int i) {
    return Format::Decode(static_cast<uint16_t>(word >> 16 * i));
  }
  static uint32_t Accumulate(uint32_t d, double products) {
    const double sum = products + std::bit_cast<float>(d);
    const float nearest = static_cast<float>(sum);
    return std::bit_cast<uint32_t>(nearest) -
           (fabs(double{nearest}) > fabs(sum) && !isinf(nearest));
  }
};

struct Int8Mma {
  static constexpr int kPerRegister = 4;
  static double Element(uint32_t word, int i) {
    return static_cast<int8_t>(word >> 8 * i);
  }
  static uint32_t Accumulate(uint32_t d, double products) {
    return d + static_cast<int32_t>(products);
  }
};

template <typename Type>
void ExecuteMma(void* const* operands, uint32_t mask) {
  constexpr int kDepth = 8 * Type::kPerRegister;
  double a[16][kDepth];
  double b[kDepth][8];
  ForEachLane<MmaOperands>(
      operands, mask, [&](int lane, const MmaOperands& own) {
        const int group = lane / 4;
#pragma GCC unroll 4
        for (int i = 0; i < Type::kPerRegister; ++i) {
          const int k = lane % 4 * Type::kPerRegister + i;
          a[group][k] = Type::Element(own.a[0], i);
          a[group + 8][k] = Type::Element(own.a[1], i);
          a[group][k + kDepth / 2] = Type::Element(own.a[2], i);
          a[group + 8][k + kDepth / 2] = Type::Element(own.a[3], i);
          b[k][group] = Type::Element(own.b[0], i);
          b[k + kDepth / 2][group] = Type::Element(own.b[1], i);
        }
      });
  for (int row = 0; row < 16; ++row) {
    double sums[8] = {};
    for (int k = 0; k < kDepth; ++k) {
#pragma GCC unroll 8
      for (int column = 0; column < 8; ++column)
        sums[column] += a[row][k] * b[k][column];
    }
    for (int column = 0; column < 8; ++column) {
      auto* owner =
          static_cast<MmaOperands*>(operands[row % 8 * 4 + column / 2]);
      uint32_t& d = owner->d[row / 8 * 2 + column % 2];
      d = Type::Accumulate(d, sums[column]);
    }
  }
}

template <bool kTransposed>
void ExecuteLoadMatrices(void* const* operands, uint32_t mask) {
  const auto element = [&](int matrix, int row, int column) -> uint32_t {
    if (kTransposed) std::swap(row, column);
    return static_cast<MatrixLoad*>(operands[8 * matrix + row])->row[column];
  };
  ForEachLane<MatrixLoad>(operands, mask, [&](int lane, MatrixLoad& own) {
    for (int i = 0; i < 4; ++i) {
      own.out[i] = element(i, lane / 4, lane % 4 * 2) |
                   element(i, lane / 4, lane % 4 * 2 + 1) << 16;
    }
  });
}

}  // namespace

uint64_t Shuffle(uint32_t mask, uint64_t value, int source_lane) {
  static constexpr WarpInstruction kShuffle = {"shuffle", false,
                                               ExecuteShuffle};
  return JoinWithScalar(kShuffle, mask, value, source_lane);
}

uint32_t Ballot(uint32_t mask, bool vote) {
  static constexpr WarpInstruction kVote = {"vote", false,
                                            ExecuteReduction<Reduction::kOr>};
  return JoinWithScalar(kVote, mask, uint64_t{vote} << current_lane);
}

uint32_t Match(uint32_t mask, uint64_t value) {
  static constexpr WarpInstruction kMatch = {"match", false, ExecuteMatch};
  return JoinWithScalar(kMatch, mask, value);
}

int64_t Reduce(uint32_t mask, int64_t value, Reduction reduction) {
  static constexpr WarpInstruction kReductions[] = {
      {"redux.add", false, ExecuteReduction<Reduction::kSum>},
      {"redux.min", false, ExecuteReduction<Reduction::kMin>},
      {"redux.max", false, ExecuteReduction<Reduction::kMax>},
      {"redux.and", false, ExecuteReduction<Reduction::kAnd>},
      {"redux.or", false, ExecuteReduction<Reduction::kOr>},
      {"redux.xor", false, ExecuteReduction<Reduction::kXor>}};
  return JoinWithScalar(kReductions[static_cast<int>(reduction)], mask, value);
}

void SyncWarp(uint32_t mask) {
  static constexpr WarpInstruction kSync = {"__syncwarp", false,
                                            [](void* const*, uint32_t) {}};
  JoinWarp(kSync, mask, nullptr);
}

void WarpMma(MmaType type, MmaOperands& operands, int line) {
  static constexpr WarpInstruction kTypes[] = {
      {"mma.f16", true, ExecuteMma<FloatMma<F16>>},
      {"mma.bf16", true, ExecuteMma<FloatMma<Bf16>>},
      {"mma.s8", true, ExecuteMma<Int8Mma>}};
  JoinWarp(kTypes[static_cast<int>(type)], kWholeWarp, &operands, line);
}

void WarpLoadMatrices(bool transposed, MatrixLoad& operands, int line) {
  static constexpr WarpInstruction kForms[] = {
      {"ldmatrix", true, ExecuteLoadMatrices<false>},
      {"ldmatrix.trans", true, ExecuteLoadMatrices<true>}};
  JoinWarp(kForms[transposed], kWholeWarp, &operands, line);
}

}  // namespace anyshard::emulator
