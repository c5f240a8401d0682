#include "worker/weights/float_reader.h"

#include <algorithm>
#include <cstring>

#include "common/base/status.h"
#include "common/quant/coded_reader.h"

namespace anyshard::loader {
namespace {

template <int kSize>
void CopyColumnsOf(const std::byte* values, int64_t height, int64_t width,
                   Range columns, std::byte* out) {
  // The lines of so many rows stay in the cache from one column to the next.
  constexpr int64_t kTile = 32;
  for (int64_t first = 0; first < height; first += kTile) {
    const int64_t end = std::min(height, first + kTile);
    for (int64_t i = 0; i < columns.size(); ++i) {
      for (int64_t row = first; row < end; ++row) {
        std::memcpy(out + (i * height + row) * kSize,
                    values + (row * width + columns.begin + i) * kSize, kSize);
      }
    }
  }
}

}  // namespace

void CopyColumns(std::span<const std::byte> values, int64_t width, int64_t size,
                 Range columns, void* out) {
  if (columns.empty()) return;
  const auto copy = size == 4   ? CopyColumnsOf<4>
                    : size == 2 ? CopyColumnsOf<2>
                                : CopyColumnsOf<1>;
  copy(values.data(), std::ssize(values) / size / width, width, columns,
       static_cast<std::byte*>(out));
}

void FloatReader::Announce() const {
  // One large read needs no announcement to overlap its round trips.
  if (segment_.transposed) return;
  for (const Range run : quant::RunsOf(rows_))
    source_.WillRead(segment_.tensor, run, columns_);
}

absl::Status FloatReader::FetchTransposed() {
  const auto [lowest, highest] = std::ranges::minmax(rows_);
  held_ = {lowest, highest + 1};
  // Without a shape, the tensor is one matrix, and its size does not matter.
  const std::vector<int64_t>& shape = segment_.shape;
  const int64_t height = shape.empty() ? held_.end : shape[shape.size() - 2];
  const int64_t width = shape.empty() ? 0 : shape.back();
  const int64_t matrix = lowest / height;
  ANYSHARD_CHECK(highest / height == matrix);
  const DType dtype = segment_.encoding.stored;
  transposed_ = std::make_unique_for_overwrite<std::byte[]>(
      columns_.size() * held_.size() * SizeOf(dtype));
  return source_.Read(segment_.tensor, columns_.Shifted(matrix * width),
                      held_.Shifted(-matrix * height), dtype,
                      transposed_.get());
}

absl::Status FloatReader::Read(Range strip, void* out) {
  if (strip.empty() || columns_.empty()) return absl::OkStatus();
  if (segment_.transposed) {
    std::call_once(fetched_, [this] { status_ = FetchTransposed(); });
    RETURN_IF_ERROR(status_);
  }
  const DType dtype = segment_.encoding.stored;
  const int64_t row_bytes = columns_.size() * SizeOf(dtype);
  auto* next = static_cast<std::byte*>(out);
  for (const Range run :
       quant::RunsOf(rows_.subspan(strip.begin, strip.size()))) {
    if (segment_.transposed) {
      CopyColumns(std::span(transposed_.get(), held_.size() * row_bytes),
                  held_.size(), SizeOf(dtype), run.Shifted(-held_.begin), next);
    } else {
      RETURN_IF_ERROR(
          source_.Read(segment_.tensor, run, columns_, dtype, next));
    }
    next += run.size() * row_bytes;
  }
  return absl::OkStatus();
}

}  // namespace anyshard::loader
