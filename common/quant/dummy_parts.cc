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
    } else {
      static_cast<uint16_t*>(out)[i] =
          element == Element::kF16 ? FloatToF16(value) : FloatToBf16(value);
    }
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
  } else if (&part == &layout.scales) {
    const float scale = 1 / (TraitsOf(coding.format).spread *
                             std::sqrt(static_cast<float>(layout.columns)));
    FillFloats(seed, across, part.element, scale, scale / 4, out);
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
