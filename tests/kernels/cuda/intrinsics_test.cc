// On the emulator these test the host twins. On a GPU they test that the twins
// and the instructions mean the same.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "tests/kernels/cuda/device_array.h"
#include "tests/kernels/cuda/intrinsics_kernels.h"

namespace anyshard::cuda {
namespace {

// Small integers, so that every order of summation gives the same.
template <typename T, typename Sum>
void ExpectPlainProduct(Element element, Feed feed) {
  constexpr int kDepth = 32 / sizeof(T);
  std::mt19937 random(1);
  const auto draw = [&] { return static_cast<int>(random() % 256) - 128; };
  std::vector<T> a(16 * kDepth);
  std::vector<T> b(16 * kDepth);
  std::vector<Sum> d(16 * 16);
  for (T& x : a) x = static_cast<T>(static_cast<float>(draw()));
  for (T& x : b) x = static_cast<T>(static_cast<float>(draw()));
  for (Sum& x : d) x = static_cast<Sum>(draw());
  const DeviceArray<T> device_a(a);
  const DeviceArray<T> device_b(b);
  const DeviceArray<Sum> device_d(d);

  for (int i = 0; i < 16; ++i) {
    for (int j = 0; j < 16; ++j) {
      for (int k = 0; k < kDepth; ++k) {
        const T right =
            b[feed == Feed::kTransposed ? k * 16 + j : j * kDepth + k];
        d[i * 16 + j] += static_cast<Sum>(
            static_cast<float>(a[i * kDepth + k]) * static_cast<float>(right));
      }
    }
  }
  ASSERT_EQ(MultiplyTile(element, feed, device_a.data(), device_b.data(),
                         device_d.data()),
            cudaSuccess);
  EXPECT_EQ(device_d.Read(), d) << "feed " << static_cast<int>(feed);
}

TEST(CudaIntrinsicsTest, MmaIsAPlainProduct) {
  for (const Feed feed :
       {Feed::kByHand, Feed::kLoadMatrices, Feed::kTransposed}) {
    ExpectPlainProduct<__half, float>(Element::kF16, feed);
    ExpectPlainProduct<__nv_bfloat16, float>(Element::kBf16, feed);
    if (feed != Feed::kTransposed)
      ExpectPlainProduct<int8_t, int32_t>(Element::kInt8, feed);
  }
}

TEST(CudaIntrinsicsTest, AsynchronousCopiesArriveOrFillWithZeros) {
  std::vector<uint32_t> in(32);
  std::iota(in.begin(), in.end(), 1);
  const DeviceArray<uint32_t> device_in(in);
  const DeviceArray<uint32_t> out(96);
  ASSERT_EQ(CopyThroughShared(device_in.data(), 20, out.data()), cudaSuccess);
  std::vector<uint32_t> expected(96);
  for (int i = 0; i < 96; ++i) expected[i] = i % 32 < 20 ? in[i % 32] : 0;
  EXPECT_EQ(out.Read(), expected);
}

TEST(CudaIntrinsicsTest, FastExp2IsCloseAndFlushesSubnormals) {
  std::vector<float> in(128);
  for (int i = 0; i < 128; ++i) in[i] = 1.7f * static_cast<float>(i - 64);
  in[0] = -INFINITY;
  in[1] = -130;
  const DeviceArray<float> device_in(in);
  const DeviceArray<float> out(128);
  ASSERT_EQ(Exp2(device_in.data(), out.data()), cudaSuccess);
  const std::vector<float> powers = out.Read();
  EXPECT_EQ(powers[0], 0);
  EXPECT_EQ(powers[1], 0);
  for (int i = 2; i < 128; ++i)
    EXPECT_NEAR(powers[i] / std::exp2(double{in[i]}), 1, 0x1p-22) << in[i];
}

TEST(CudaIntrinsicsTest, WarpFunctionsReadTheDocumentedLanes) {
  const DeviceArray<int> out(32 * kWarpResults);
  ASSERT_EQ(UseWarpFunctions(out.data()), cudaSuccess);
  const std::vector<int> results = out.Read();
  for (int lane = 0; lane < 32; ++lane) {
    const std::vector<int> expected = {105,
                                       103 + lane / 8 * 8,
                                       100 + (lane % 16 < 3 ? lane : lane - 3),
                                       100 + (lane % 16 > 12 ? lane : lane + 3),
                                       100 + (lane ^ 5),
                                       100 + (lane & ~8),
                                       0x22222222,
                                       static_cast<int>(0xffu << lane / 8 * 8),
                                       -26,
                                       lane < 16 ? 1720 : 1976,
                                       7,
                                       1};
    const auto row = results.begin() + lane * kWarpResults;
    EXPECT_EQ(std::vector<int>(row, row + kWarpResults), expected)
        << "lane " << lane;
  }
}

// Every finite value, and what lies at and around the middle to the next.
template <typename T>
void ExpectRoundingToEven(int fraction_bits, T (*from_float)(float),
                          T (*from_double)(double)) {
  const int bias = (1 << (14 - fraction_bits)) - 1;
  const auto value = [&](int code) {
    const int exponent = code >> fraction_bits;
    const int fraction =
        code % (1 << fraction_bits) + (exponent > 0 ? 1 << fraction_bits : 0);
    return std::ldexp(fraction, std::max(exponent, 1) - bias - fraction_bits);
  };
  const auto code_of = [](T x) { return int{std::bit_cast<uint16_t>(x)}; };
  for (int code = 0; code >> fraction_bits <= 2 * bias; ++code) {
    const auto exact = static_cast<float>(value(code));
    const double middle = (value(code) + value(code + 1)) / 2;
    ASSERT_EQ(code_of(from_float(-exact)), code | 0x8000);
    ASSERT_EQ(static_cast<float>(from_float(-exact)), -exact);
    ASSERT_EQ(code_of(from_float(static_cast<float>(middle))), code + code % 2);
    ASSERT_EQ(code_of(from_double(std::nextafter(middle, 0))), code);
    ASSERT_EQ(code_of(from_double(middle * (1 + 0x1p-30))), code + 1);
  }
  EXPECT_EQ(static_cast<float>(from_float(INFINITY)), INFINITY);
  EXPECT_EQ(code_of(from_float(NAN)), 0x7fff);
}

TEST(CudaIntrinsicsTest, ConversionsRoundToNearestEven) {
  ExpectRoundingToEven<__half>(10, __float2half_rn, __double2half);
  ExpectRoundingToEven<__nv_bfloat16>(7, __float2bfloat16_rn,
                                      __double2bfloat16);
}

}  // namespace
}  // namespace anyshard::cuda
