// From the layout of device_matrix.h to numbers in registers.

#ifndef ANYSHARD_KERNELS_CUDA_UNPACK_CUH_
#define ANYSHARD_KERNELS_CUDA_UNPACK_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/cuda/device_matrix.h"

namespace anyshard::cuda {

// Eight activations or weights of one lane.
using Eight = float[kLaneColumns];

// A "pair" is two 16-bit floats in a word, the first in its low half.
template <typename Pair>
__device__ __forceinline__ uint32_t PairBits(const Pair& pair) {
  uint32_t bits;
  memcpy(&bits, &pair, sizeof(bits));
  return bits;
}

__device__ __forceinline__ __nv_bfloat162 AsBf16Pair(uint32_t bits) {
  __nv_bfloat162 pair;
  memcpy(static_cast<void*>(&pair), &bits, sizeof(bits));
  return pair;
}

__device__ __forceinline__ uint32_t SubtractPairs(uint32_t a, uint32_t b) {
  return PairBits(__hsub2(AsBf16Pair(a), AsBf16Pair(b)));
}

__device__ __forceinline__ float FromBf16Pair(uint32_t pair, int i) {
  return __uint_as_float(i == 0 ? pair << 16 : pair & 0xFFFF0000U);
}

__device__ __forceinline__ float FromF16Pair(uint32_t pair, int i) {
  return __half2float(
      __ushort_as_half(static_cast<uint16_t>(pair >> (16 * i))));
}

// The BF16 pair of two floats that need no rounding, or are to be truncated.
__device__ __forceinline__ uint32_t TruncateToPair(float first, float second) {
  return __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
}

__device__ __forceinline__ uint32_t RoundToPair(float first, float second) {
  return PairBits(__floats2bfloat162_rn(first, second));
}

__device__ __forceinline__ uint4 RoundToBf16(const Eight& x) {
  return make_uint4(RoundToPair(x[0], x[1]), RoundToPair(x[2], x[3]),
                    RoundToPair(x[4], x[5]), RoundToPair(x[6], x[7]));
}

__device__ __forceinline__ uint32_t WordAt(const uint4& words, int i) {
  if (i < 2) return i == 0 ? words.x : words.y;
  return i == 2 ? words.z : words.w;
}

// Element `index` of an array of F32, F16 or BF16.
__device__ __forceinline__ float LoadAsFloat(const void* array, DType dtype,
                                             int64_t index) {
  if (dtype == DType::kF32) return static_cast<const float*>(array)[index];
  const uint32_t bits = static_cast<const uint16_t*>(array)[index];
  return dtype == DType::kF16 ? FromF16Pair(bits, 0) : FromBf16Pair(bits, 0);
}

// Reads the first `valid` floats, at most eight, and gives zeros for the rest.
__device__ __forceinline__ void LoadEight(const float* from, int valid,
                                          Eight& out) {
  if (valid >= kLaneColumns &&
      reinterpret_cast<uintptr_t>(from) % sizeof(float4) == 0) {
#pragma unroll
    for (int i = 0; i < kLaneColumns; i += 4) {
      const float4 four = __ldg(reinterpret_cast<const float4*>(from + i));
      out[i] = four.x;
      out[i + 1] = four.y;
      out[i + 2] = four.z;
      out[i + 3] = four.w;
    }
  } else {
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i)
      out[i] = i < valid ? __ldg(from + i) : 0.0F;
  }
}

// 128 as a BF16 pair. Its last seven bits count in ones.
inline constexpr uint32_t kPairOf128 = 0x43004300;

__device__ __forceinline__ uint32_t MultiplyPairs(uint32_t a, uint32_t b) {
  return PairBits(__hmul2(AsBf16Pair(a), AsBf16Pair(b)));
}

// 2^exponent as a BF16 pair.
constexpr uint32_t PairOfPower(int exponent) {
  return (exponent + 127U) * 0x00800080U;
}

// The BF16 pair of the E4M3 codes in the low byte of each half.
__device__ __forceinline__ uint32_t DecodeE4m3Pair(uint32_t codes) {
  // Moved to BF16's fields, a code is 2^-120 times its value, subnormals
  // included. The one magnitude that carries when raised is NaN.
  const uint32_t magnitude = codes & 0x007F007FU;
  const uint32_t nan = ((magnitude + 0x00010001U) & 0x00800080U) * 0xFFU;
  const uint32_t small = (codes << 8 & 0x80008000U) | magnitude << 4 | nan;
  return MultiplyPairs(small, PairOfPower(120));
}

// The E8M0 scale in byte `i` of `bytes`. The least is a subnormal and the
// greatest a NaN, which both have the top bit of the fraction.
__device__ __forceinline__ float DecodeE8m0(uint32_t bytes, int i) {
  const uint32_t byte = bytes >> (8 * i) & 0xFF;
  return __uint_as_float(byte << 23 | (byte - 1 >= 254 ? 1U << 22 : 0));
}

// What DecodePair needs to know of a row, whose zero or block scale is byte `i`
// of `bytes`.
template <Element kElement>
__device__ __forceinline__ uint32_t RowPair(uint32_t bytes, int i) {
  if constexpr (kElement == Element::kCode4) {
    return __byte_perm(bytes, kPairOf128, 0x5050 + i * 0x0101);
  } else if constexpr (kElement == Element::kMxFp4) {
    return PairOfPower(126);
  } else if constexpr (kElement == Element::kNvFp4) {
    // 2^126 times the scale would overflow. Two rows share the decoding.
    static_assert(kNvFp4Shortfall == 1 << (126 - 118));
    const uint32_t two =
        MultiplyPairs(DecodeE4m3Pair(bytes >> (i % 2 * 8)), PairOfPower(118));
    return __byte_perm(two, 0, i < 2 ? 0x1010 : 0x3232);
  } else {
    const float offset =
        __uint_as_float(__byte_perm(bytes, 0x4B000000, 0x7440 + i)) -
        (0x1p23F + 128);
    return TruncateToPair(offset, offset);
  }
}

// Two codes, less their zero or times NVFP4's block scale, as a BF16 pair,
// which holds any of them exactly. They are the lowest bits of each half of
// `codes`.
template <Element kElement>
__device__ __forceinline__ uint32_t DecodePair(uint32_t codes, uint32_t row) {
  if constexpr (kElement == Element::kCode4) {
    // Taking the 128s from `row` makes one instruction of the masking.
    return SubtractPairs((codes & 0x000F000FU) | (row & ~0x000F000FU), row);
  } else if constexpr (kElement == Element::kCode8) {
    // The top bit decides whether 128 or 256 is taken from 128 + the others.
    const uint32_t low = (codes & 0x007F007FU) | kPairOf128;
    const uint32_t top = (~codes & 0x00800080U) | kPairOf128;
    return SubtractPairs(SubtractPairs(low, top), row);
  } else if constexpr (IsFp4(kElement)) {
    // One product copies a code to where BF16 has its sign, and to where its
    // exponent meets its fraction. It then reads as 2^-126 times its value.
    return MultiplyPairs((codes & 0x000F000FU) * 0x1040U & 0x81C081C0U, row);
  } else {
    static_assert(kElement == Element::kFp8);
    return DecodeE4m3Pair(codes);
  }
}

template <Element kElement>
__device__ __forceinline__ void UnpackCodes(const DeviceMatrix& matrix, int row,
                                            int column, Eight& out) {
  constexpr int kBits = BitsOf(kElement);
  const int step = column / kStep;
  const uint32_t* words =
      static_cast<const uint32_t*>(matrix.values) +
      matrix.WordOf(row, step, column % kStep / kLaneColumns);
  uint32_t byte = 1U << (kBits - 1);
  float scale = 0;
  if constexpr (IsFp4(kElement)) {
    const int block = column / GranuleOf(kElement);
    byte = matrix.block_scales[matrix.BlockScaleOf(row, block)];
    scale =
        kElement == Element::kMxFp4
            ? DecodeE8m0(byte, 0)
            : static_cast<const float*>(matrix.scales)[matrix.ScaleOf(row, 0)];
  } else {
    const int64_t group = matrix.ScaleOf(row, matrix.GroupOf(step));
    scale = LoadAsFloat(matrix.scales, matrix.scale_type, group);
    if (matrix.zeros != nullptr) byte = matrix.zeros[group];
  }
  const uint32_t row_pair = RowPair<kElement>(byte, 0);
#pragma unroll
  for (int i = 0; i < kLaneColumns; i += 2) {
    const CodePlace place = PlaceOf(kBits, i);
    const uint32_t pair = DecodePair<kElement>(
        __ldg(words + place.word) >> place.shift, row_pair);
    out[i] = FromBf16Pair(pair, 0) * scale;
    out[i + 1] = FromBf16Pair(pair, 1) * scale;
  }
}

// Gives the `valid` > 0 weights of `row` from `column` on, at most eight, and
// zeros for the rest. Unless they are floats, `column` is a multiple of eight.
template <Element kElement>
__device__ __forceinline__ void UnpackEight(const DeviceMatrix& matrix, int row,
                                            int column, int valid, Eight& out) {
  const int64_t first = int64_t{row} * matrix.stride() + column;
  constexpr bool kF16 = kElement == Element::kF16;
  if constexpr (kElement == Element::kF32) {
    LoadEight(static_cast<const float*>(matrix.values) + first, valid, out);
  } else if constexpr (!IsFloat(kElement)) {
    UnpackCodes<kElement>(matrix, row, column, out);
  } else if (column % kLaneColumns != 0) {
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i)
      out[i] = i < valid
                   ? LoadAsFloat(matrix.values,
                                 kF16 ? DType::kF16 : DType::kBF16, first + i)
                   : 0.0F;
  } else {
    const uint4 pairs =
        __ldg(static_cast<const uint4*>(matrix.values) + first / kLaneColumns);
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) {
      const uint32_t pair = WordAt(pairs, i / 2);
      out[i] = kF16 ? FromF16Pair(pair, i % 2) : FromBf16Pair(pair, i % 2);
    }
  }
#pragma unroll
  for (int i = 0; i < kLaneColumns; ++i) out[i] = i < valid ? out[i] : 0.0F;
}

// Calls `function` with `element` as a constant.
template <typename Function>
__device__ __forceinline__ void WithElement(Element element,
                                            Function function) {
  using enum Element;
  switch (element) {
    case kF32:
      return function(std::integral_constant<Element, kF32>());
    case kF16:
      return function(std::integral_constant<Element, kF16>());
    case kBF16:
      return function(std::integral_constant<Element, kBF16>());
    case kCode4:
      return function(std::integral_constant<Element, kCode4>());
    case kCode8:
      return function(std::integral_constant<Element, kCode8>());
    case kFp8:
      return function(std::integral_constant<Element, kFp8>());
    case kMxFp4:
      return function(std::integral_constant<Element, kMxFp4>());
    case kNvFp4:
      return function(std::integral_constant<Element, kNvFp4>());
  }
}

__device__ __forceinline__ void UnpackEight(const DeviceMatrix& matrix, int row,
                                            int column, int valid, Eight& out) {
  WithElement(matrix.element, [&](auto element) {
    UnpackEight<decltype(element)::value>(matrix, row, column, valid, out);
  });
}

}  // namespace anyshard::cuda

#endif  // ANYSHARD_KERNELS_CUDA_UNPACK_CUH_
