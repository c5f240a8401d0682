// Stand-ins for the keywords, variables and functions of device code.

#ifndef ANYSHARD_TOOLS_CUDA_EMULATOR_INCLUDE_DEVICE_FUNCTIONS_H_
#define ANYSHARD_TOOLS_CUDA_EMULATOR_INCLUDE_DEVICE_FUNCTIONS_H_

#include <emulated_thread.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include <bit>
#include <limits>
#include <type_traits>

// __shared__ is left out on purpose: see kernels/cuda/intrinsics.cuh.
#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

inline constexpr int warpSize = ::anyshard::emulator::kWarpLanes;

namespace anyshard::emulator {

// `source` is the lane to read, within this lane's segment of `width`. Outside
// it, a lane keeps its own value.
template <typename T>
T ShuffleInSegment(unsigned mask, T value, int source, int width) {
  static_assert(sizeof(T) <= 8 &&
                (std::is_arithmetic_v<T> || requires { T::kIsNarrow; }));
  if (width < 1 || width > kWarpLanes || (width & (width - 1)) != 0)
    Fault(cudaErrorLaunchFailure, "a shuffle has width %d", width);
  const int first = current_lane & -width;
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  bits = Shuffle(mask, bits,
                 source >= 0 && source < width ? first + source : current_lane);
  __builtin_memcpy(static_cast<void*>(&value), &bits, sizeof(T));
  return value;
}

// Blocks run one after another, and threads until they wait, so a plain update
// is atomic.
template <typename T>
T Replace(T* address, T value) {
  const T old = *address;
  *address = value;
  return old;
}

// Conversions saturate. NaN gives zero from F32 to 32 bits, else the top bit.
template <typename To, typename From>
To Saturated(From whole) {
  using Limits = std::numeric_limits<To>;
  if (whole != whole) {
    return sizeof(From) == 4 && sizeof(To) == 4
               ? 0
               : static_cast<To>(uint64_t{1} << (8 * sizeof(To) - 1));
  }
  if (whole <= static_cast<From>(Limits::min())) return Limits::min();
  if (whole >= static_cast<From>(Limits::max())) return Limits::max();
  return static_cast<To>(whole);
}

inline float ReciprocalRoot(float x) {
  return static_cast<float>(1 / sqrt(double{x}));
}

}  // namespace anyshard::emulator

// Synchronization.

inline void __syncthreads(const char* file = __builtin_FILE(),
                          int line = __builtin_LINE()) {
  anyshard::emulator::Barrier(false, file, line);
}
inline int __syncthreads_count(int vote, const char* file = __builtin_FILE(),
                               int line = __builtin_LINE()) {
  return anyshard::emulator::Barrier(vote != 0, file, line);
}
inline int __syncthreads_or(int vote, const char* file = __builtin_FILE(),
                            int line = __builtin_LINE()) {
  return __syncthreads_count(vote, file, line) != 0;
}
inline int __syncthreads_and(int vote, const char* file = __builtin_FILE(),
                             int line = __builtin_LINE()) {
  return __syncthreads_count(vote == 0, file, line) == 0;
}
inline void __syncwarp(unsigned mask = anyshard::emulator::kWholeWarp) {
  anyshard::emulator::SyncWarp(mask);
}
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}
[[noreturn]] inline void __trap() {
  anyshard::emulator::Fault(cudaErrorLaunchFailure, "the kernel trapped");
}

// Warps.

template <typename T>
T __shfl_sync(unsigned mask, T value, int lane, int width = warpSize) {
  return anyshard::emulator::ShuffleInSegment(mask, value, lane & (width - 1),
                                              width);
}
template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  const int own = anyshard::emulator::current_lane & (width - 1);
  return anyshard::emulator::ShuffleInSegment(
      mask, value, own - static_cast<int>(delta % warpSize), width);
}
template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta,
                   int width = warpSize) {
  const int own = anyshard::emulator::current_lane & (width - 1);
  return anyshard::emulator::ShuffleInSegment(
      mask, value, own + static_cast<int>(delta % warpSize), width);
}
// This one may read earlier segments, but not later ones.
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask, int width = warpSize) {
  const int lane = anyshard::emulator::current_lane;
  const int source = lane ^ (lane_mask & (warpSize - 1));
  const int first = lane & -width;
  return source < first ? anyshard::emulator::ShuffleInSegment(mask, value,
                                                               source, warpSize)
                        : anyshard::emulator::ShuffleInSegment(
                              mask, value, source - first, width);
}
inline unsigned __ballot_sync(unsigned mask, int vote) {
  return anyshard::emulator::Ballot(mask, vote != 0);
}
inline int __any_sync(unsigned mask, int vote) {
  return __ballot_sync(mask, vote) != 0;
}
inline int __all_sync(unsigned mask, int vote) {
  return __ballot_sync(mask, vote == 0) == 0;
}
inline unsigned __match_any_sync(unsigned mask, unsigned long long value) {
  return anyshard::emulator::Match(mask, value);
}

#define ANYSHARD_REDUCTION(name, T, reduction)                   \
  inline T name(unsigned mask, T value) {                        \
    return static_cast<T>(anyshard::emulator::Reduce(            \
        mask, value, anyshard::emulator::Reduction::reduction)); \
  }
ANYSHARD_REDUCTION(__reduce_add_sync, int, kSum)
ANYSHARD_REDUCTION(__reduce_min_sync, int, kMin)
ANYSHARD_REDUCTION(__reduce_max_sync, int, kMax)
ANYSHARD_REDUCTION(__reduce_add_sync, unsigned, kSum)
ANYSHARD_REDUCTION(__reduce_min_sync, unsigned, kMin)
ANYSHARD_REDUCTION(__reduce_max_sync, unsigned, kMax)
ANYSHARD_REDUCTION(__reduce_and_sync, unsigned, kAnd)
ANYSHARD_REDUCTION(__reduce_or_sync, unsigned, kOr)
ANYSHARD_REDUCTION(__reduce_xor_sync, unsigned, kXor)
#undef ANYSHARD_REDUCTION

// Memory.

#define ANYSHARD_ATOMIC(name, T, result)                    \
  inline T name(T* address, T value) {                      \
    const T old = *address;                                 \
    return anyshard::emulator::Replace<T>(address, result); \
  }
#define ANYSHARD_INTEGER_ATOMICS(T)                                      \
  ANYSHARD_ATOMIC(atomicAdd, T,                                          \
                  static_cast<std::make_unsigned_t<T>>(old) + value)     \
  ANYSHARD_ATOMIC(atomicMin, T, value < old ? value : old)               \
  ANYSHARD_ATOMIC(atomicMax, T, value > old ? value : old)               \
  ANYSHARD_ATOMIC(atomicAnd, T, (old & value))                           \
  ANYSHARD_ATOMIC(atomicOr, T, old | value)                              \
  ANYSHARD_ATOMIC(atomicXor, T, old ^ value)                             \
  inline T atomicExch(T* address, T value) {                             \
    return anyshard::emulator::Replace(address, value);                  \
  }                                                                      \
  inline T atomicCAS(T* address, T expected, T value) {                  \
    return *address == expected ? atomicExch(address, value) : *address; \
  }
ANYSHARD_INTEGER_ATOMICS(int)
ANYSHARD_INTEGER_ATOMICS(unsigned)
ANYSHARD_INTEGER_ATOMICS(unsigned long long)
ANYSHARD_ATOMIC(atomicAdd, float, old + value)
ANYSHARD_ATOMIC(atomicAdd, double, old + value)
ANYSHARD_ATOMIC(atomicSub, int, static_cast<unsigned>(old) - value)
ANYSHARD_ATOMIC(atomicSub, unsigned, old - value)
ANYSHARD_ATOMIC(atomicInc, unsigned, old >= value ? 0 : old + 1)
ANYSHARD_ATOMIC(atomicMin, long long, value < old ? value : old)
ANYSHARD_ATOMIC(atomicMax, long long, value > old ? value : old)
#undef ANYSHARD_INTEGER_ATOMICS
#undef ANYSHARD_ATOMIC

template <typename T>
T __ldg(const T* global) {
  return *global;
}
template <typename T>
T __ldcg(const T* global) {
  return *global;
}
template <typename T>
T __ldcs(const T* global) {
  return *global;
}

// Integers.

#define ANYSHARD_MIN_MAX(T)                        \
  inline T min(T a, T b) { return b < a ? b : a; } \
  inline T max(T a, T b) { return b > a ? b : a; }
ANYSHARD_MIN_MAX(int)
ANYSHARD_MIN_MAX(unsigned)
ANYSHARD_MIN_MAX(long)
ANYSHARD_MIN_MAX(unsigned long)
ANYSHARD_MIN_MAX(long long)
ANYSHARD_MIN_MAX(unsigned long long)
#undef ANYSHARD_MIN_MAX

inline int __popc(unsigned x) { return std::popcount(x); }
inline int __popcll(unsigned long long x) { return std::popcount(x); }
inline int __clz(int x) { return std::countl_zero(static_cast<unsigned>(x)); }
inline int __clzll(long long x) {
  return std::countl_zero(static_cast<uint64_t>(x));
}
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline unsigned __umulhi(unsigned a, unsigned b) {
  return uint64_t{a} * b >> 32;
}
inline unsigned long long __umul64hi(unsigned long long a,
                                     unsigned long long b) {
  return static_cast<__uint128_t>(a) * b >> 64;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) << shift % 32 >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}
inline unsigned __byte_perm(unsigned x, unsigned y, unsigned selector) {
  const uint64_t bytes = uint64_t{y} << 32 | x;
  unsigned out = 0;
  for (int i = 0; i < 4; ++i)
    out |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return out;
}
inline int __dp4a(int a, int b, int sum) {
  for (int i = 0; i < 32; i += 8)
    sum += static_cast<int8_t>(a >> i) * static_cast<int8_t>(b >> i);
  return sum;
}
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int i = 0; i < 32; i += 8) sum += (a >> i & 0xff) * (b >> i & 0xff);
  return sum;
}

// Floating point. The C library supplies the rest.

// Macros, since glibc declares these names for itself.
#define __expf(x) expf(x)
#define __logf(x) logf(x)
#define __log2f(x) log2f(x)
#define rsqrtf(x) ::anyshard::emulator::ReciprocalRoot(x)

inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline double min(double a, double b) { return fmin(a, b); }
inline double max(double a, double b) { return fmax(a, b); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __fdividef(float a, float b) {
  return fabsf(b) > 0x1p126f ? a * 0 : a / b;
}
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dsub_rn(double a, double b) { return a - b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __ddiv_rn(double a, double b) { return a / b; }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }

inline float __int_as_float(int x) { return std::bit_cast<float>(x); }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline double __longlong_as_double(long long x) {
  return std::bit_cast<double>(x);
}
inline long long __double_as_longlong(double x) {
  return std::bit_cast<long long>(x);
}

inline float __int2float_rn(int x) { return static_cast<float>(x); }
inline float __uint2float_rn(unsigned x) { return static_cast<float>(x); }
inline float __ll2float_rn(long long x) { return static_cast<float>(x); }
inline float __ull2float_rn(unsigned long long x) {
  return static_cast<float>(x);
}
inline float __double2float_rn(double x) { return static_cast<float>(x); }
inline double __ll2double_rn(long long x) { return static_cast<double>(x); }
inline double __ull2double_rn(unsigned long long x) {
  return static_cast<double>(x);
}

#define ANYSHARD_TO_INTEGER(name, From, To)             \
  inline To name##_rn(From x) {                         \
    return anyshard::emulator::Saturated<To>(rint(x));  \
  }                                                     \
  inline To name##_rz(From x) {                         \
    return anyshard::emulator::Saturated<To>(trunc(x)); \
  }                                                     \
  inline To name##_rd(From x) {                         \
    return anyshard::emulator::Saturated<To>(floor(x)); \
  }                                                     \
  inline To name##_ru(From x) {                         \
    return anyshard::emulator::Saturated<To>(ceil(x));  \
  }
ANYSHARD_TO_INTEGER(__float2int, float, int)
ANYSHARD_TO_INTEGER(__float2uint, float, unsigned)
ANYSHARD_TO_INTEGER(__float2ll, float, long long)
ANYSHARD_TO_INTEGER(__float2ull, float, unsigned long long)
ANYSHARD_TO_INTEGER(__double2int, double, int)
ANYSHARD_TO_INTEGER(__double2ll, double, long long)
ANYSHARD_TO_INTEGER(__double2ull, double, unsigned long long)
#undef ANYSHARD_TO_INTEGER

#endif  // ANYSHARD_TOOLS_CUDA_EMULATOR_INCLUDE_DEVICE_FUNCTIONS_H_
