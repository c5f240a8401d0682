#include "common/quant/dummy_parts.h"

#include <xxhash.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "common/base/random.h"

namespace anyshard::quant {
namespace {

// Random bytes, with the bits outside `keep` cleared and then `add` added.
void FillBytes(uint64_t seed, Range bytes, uint64_t keep, uint64_t add,
               void* out) {
  const int64_t first = bytes.begin / 8;
  std::vector<uint64_t> words(CeilDiv(bytes.end, 8) - first);
  for (size_t i = 0; i < words.size(); ++i)
    words[i] = (Mix64(seed + first + i) & keep) + add;
  std::memcpy(out,
              reinterpret_cast<const char*>(words.data()) + bytes.begin % 8,
              bytes.size());
}

// Uniform within `radius` of `center`.
void FillFloats(uint64_t seed, Range across, Element element, float center,
                float radius, void* out) {
  for (int64_t i = 0; i < across.size(); ++i) {
    const auto draw = static_cast<int32_t>(Mix64(seed + across.begin + i));
    const float value = center + radius * 0x1p-31F * static_cast<float>(draw);
    if (element == Element::kF32) {
      static_cast<float*>(out)[i] = value;
    } else if (element == Element::kE4M3) {
      static_cast<uint8_t*>(out)[i] = FloatToE4M3(value);
    } else {
      static_cast<uint16_t*>(out)[i] =
          element == Element::kF16 ? FloatToF16(value) : FloatToBf16(value);
    }
  }
}

// The powers of two on either side of `scale`, mixed so that their root mean
// square is `scale`.
void FillExponents(uint64_t seed, Range across, float scale, void* out) {
  const int below = std::ilogb(scale);
  const float ratio = std::ldexp(scale, -below);
  const auto above = static_cast<uint64_t>((ratio * ratio - 1) / 3 * 0x1p32F);
  for (int64_t i = 0; i < across.size(); ++i) {
    static_cast<uint8_t*>(out)[i] =
        127 + below + (Mix64(seed + across.begin + i) >> 32 < above ? 1 : 0);
  }
}

// Of `count` values, each run of `run` is shuffled.
template <typename T, typename Value>
void FillShuffled(uint64_t seed, int64_t count, int64_t run, Value value,
                  Range across, void* out) {
  std::vector<T> values(count);
  for (int64_t i = 0; i < count; ++i) {
    values[i] = static_cast<T>(value(i));
    std::swap(values[i], values[i - Mix64(seed + i) % (i % run + 1)]);
  }
  std::copy_n(values.begin() + across.begin, across.size(),
              static_cast<T*>(out));
}

}  // namespace

void MakeUpRow(const StoredLayout& layout, const StoredPart& part, int64_t row,
               Range across, void* out) {
  const Coding& coding = layout.coding;
  const std::string& name =
      &part == &layout.groups ? layout.transform : part.tensor;
  const uint64_t seed = Mix64(XXH3_64bits(name.data(), name.size()) + row);
  const Range bytes = across.Scaled(SizeOf(part.element));
  const int64_t group = coding.group;
  const float scale = 1 / (TraitsOf(coding.format).spread *
                           std::sqrt(static_cast<float>(layout.columns)));
  if (&part == &layout.codes) {
    // FP8 codes stay below 2, and so are never NaN.
    FillBytes(
        seed, bytes,
        part.element == Element::kE4M3 ? 0xBFBFBFBFBFBFBFBF : ~uint64_t{0}, 0,
        out);
  } else if (&part == &layout.zeros) {
    // Each is the middle code, or next to it.
    const uint64_t ones = ~uint64_t{0} / ((1 << coding.bits()) - 1);
    const uint64_t below =
        (1 << (coding.bits() - 1)) - (coding.zeros_less_one ? 2 : 1);
    FillBytes(seed, bytes, ones,
              part.element == Element::kI8 ? 0 : below * ones, out);
  } else if (part.element == Element::kE8M0) {
    FillExponents(seed, across, scale, out);
  } else if (&part == &layout.scales || &part == &layout.lead_scales) {
    const float center = layout.global_scales ? 1 : scale;
    FillFloats(seed, across, part.element, center, center / 4, out);
  } else if (&part == &layout.global_scales) {
    const float center = coding.global_divides ? 1 / scale : scale;
    FillFloats(seed, across, part.element, center, center / 8, out);
  } else if (&part == &layout.groups) {
    FillShuffled<int32_t>(
        seed, part.width, part.width, [&](int64_t i) { return i / group; },
        across, out);
  } else if (&part == &layout.pairs) {
    FillShuffled<int16_t>(
        seed, part.width, group, [&](int64_t i) { return i % group; }, across,
        out);
  } else if (&part == &layout.angles) {
    FillFloats(seed, across, part.element, 0, 1, out);
  } else {
    FillFloats(seed, across, part.element, 1, 0.25F, out);
  }
}

}  // namespace anyshard::quant
