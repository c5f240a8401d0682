// The elements of a KV cache: float, uint16_t for F16, and uint8_t for E4M3,
// which is read as cache_reading.h says.

#ifndef ANYSHARD_KERNELS_CPU_CACHE_INL_H_
#define ANYSHARD_KERNELS_CPU_CACHE_INL_H_

#include <type_traits>

#include "kernels/cache_reading.h"
#include "kernels/cpu/kernel_set.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace anyshard::cpu {
inline namespace HWY_NAMESPACE {

// Calls `function` with an element of a cache of `dtype`.
template <typename Function>
HWY_INLINE void WithCacheElement(DType dtype, Function function) {
  if (dtype == DType::kF32) return function(float{});
  if (dtype == DType::kF16) return function(uint16_t{});
  function(uint8_t{});
}

#if HWY_TARGET != HWY_SCALAR
// The F16 bits of as many E4M3 codes as `d` has lanes. Widening leaves a copy
// of the sign in the top bit of the exponent, which is cleared. One is added to
// the code meanwhile: only NaN then carries into that bit, and so borrows an
// exponent of all ones when the one is taken off again.
template <typename D>
HWY_INLINE hn::Vec<D> CodesAsHalves(D d, const uint8_t* from) {
  const auto codes =
      hn::PromoteTo(d, hn::LoadU(hn::Rebind<int8_t, D>(),
                                 reinterpret_cast<const int8_t*>(from)));
  const auto one = hn::Set(d, 0x80);
  return hn::Sub(hn::And(hn::Add(hn::ShiftLeft<7>(codes), one),
                         hn::Set(d, static_cast<int16_t>(0xBFFF))),
                 one);
}
#endif

template <typename T>
HWY_INLINE Floats LoadCached(const T* from) {
  if constexpr (std::is_same_v<T, uint8_t>) {
#if HWY_TARGET == HWY_SCALAR
    return Splat(E4M3ToFloat(*from) / kE4M3OverF16);
#else
    const hn::Rebind<int16_t, hn::ScalableTag<float>> bits;
    const hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> half;
    return hn::PromoteTo(kF, hn::BitCast(half, CodesAsHalves(bits, from)));
#endif
  } else {
    return LoadFloats(from);
  }
}

// Two neighbouring vectors, whose codes are decoded together. Their F16 go
// through memory, from where x86 converts faster.
template <typename T>
HWY_INLINE void LoadTwoCached(const T* from, Floats& first, Floats& second) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (std::is_same_v<T, uint8_t>) {
    const hn::ScalableTag<int16_t> d;
    alignas(2 * kLanes * sizeof(uint16_t)) uint16_t halves[2 * kLanes];
    hn::Store(CodesAsHalves(d, from), d, reinterpret_cast<int16_t*>(halves));
    asm("" : "+m"(halves));
    first = LoadFloats(halves);
    second = LoadFloats(halves + kLanes);
    return;
  }
#endif
  first = LoadCached(from);
  second = LoadCached(from + kLanes);
}

template <typename T>
void NarrowAs(const float* x, int64_t count, float scale, T* out) {
  if constexpr (std::is_same_v<T, uint8_t>) {
    for (int64_t i = 0; i < count; ++i) out[i] = FloatToE4M3(x[i] / scale);
  } else {
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes)
      StoreFloats(LoadFloats(x + i), out + i);
    if (i == count) return;
    T lanes[kLanes];
    StoreFloats(LoadSome(x + i, count - i), lanes);
    std::copy_n(lanes, std::min(kLanes, count - i), out + i);
  }
}

inline void Narrow(const float* x, int64_t count, DType dtype, float scale,
                   void* out) {
  WithCacheElement(dtype, [&](auto element) HWY_ATTR {
    NarrowAs(x, count, scale, static_cast<decltype(element)*>(out));
  });
}

// Reads into the cache's slack.
inline void Widen(const void* x, DType dtype, int64_t count, float* out) {
  WithCacheElement(dtype, [&](auto element) HWY_ATTR {
    const auto* from = static_cast<const decltype(element)*>(x);
    int64_t i = 0;
    for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
      Floats first, second;
      LoadTwoCached(from + i, first, second);
      StoreFloats(first, out + i);
      StoreFloats(second, out + i + kLanes);
    }
    for (; i < count; i += kLanes)
      StoreSome(LoadCached(from + i), count - i, out + i);
  });
}

inline void StoreKv(const float* key, const float* value,
                    const ops::RopeAndCache& args, int64_t place, void* head) {
  WithCacheElement(args.cache.dtype, [&](auto element) HWY_ATTR {
    using T = decltype(element);
    const int64_t dim = args.heads.dim;
    T* keys = static_cast<T*>(head);
    T narrow[model::kMaxHeadDim];
    NarrowAs(key, dim, args.scales.key, narrow);
    for (int64_t i = 0; i < dim; ++i)
      keys[i * model::kPageTokens + place] = narrow[i];
    NarrowAs(value, args.value_dim, args.scales.value,
             keys + model::kPageTokens * dim + place * args.value_dim);
  });
}

}  // namespace HWY_NAMESPACE
}  // namespace anyshard::cpu
HWY_AFTER_NAMESPACE();

#endif  // ANYSHARD_KERNELS_CPU_CACHE_INL_H_
