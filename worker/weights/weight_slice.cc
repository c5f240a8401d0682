#include "worker/weights/weight_slice.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <utility>

#include "common/base/status.h"
#include "common/model/slicing.h"
#include "common/quant/coded_reader.h"

namespace anyshard::loader {
namespace {

// Copies `columns` of `values`, which has `width` of them, to the rows of
// `out`. An element has `size` bytes.
void CopyColumns(std::span<const std::byte> values, int64_t width, int64_t size,
                 Range columns, void* out) {
  auto* next = static_cast<std::byte*>(out);
  for (int64_t column = columns.begin; column < columns.end; ++column) {
    for (int64_t at = column * size; at < std::ssize(values);
         at += width * size, next += size)
      std::memcpy(next, &values[at], size);
  }
}

}  // namespace

WeightSlice::WeightSlice(const checkpoint::TensorSource& source,
                         const model::BlockSpec& block,
                         const model::WeightSpec& weight,
                         std::span<const model::Segment> segments, Range owned,
                         std::span<const int32_t> units)
    : source_(source), columns_(model::ColumnsHeld(block, weight, owned)) {
  for (const model::Segment& segment : segments) {
    Part& part = parts_.emplace_back(Part{&segment});
    const auto add = [&](Range rows) {
      for (const Range run : model::StoredRows(segment, rows)) {
        for (int64_t row = run.begin; row < run.end; ++row)
          part.stored_rows.push_back(row);
      }
    };
    if (!units.empty() && segment.rows.follows == model::Follows::kOwnedAxis) {
      for (const int32_t unit : units)
        add(model::SliceOf(block, segment.rows, {unit, unit + 1}));
    } else {
      add(model::SliceOf(block, segment.rows, owned));
    }
    part.rows = {rows_, rows_ + std::ssize(part.stored_rows)};
    rows_ = part.rows.end;
  }
}

absl::Status WeightSlice::Read(Range rows, void* out) const {
  const DType dtype = encoding().stored;
  auto* next = static_cast<std::byte*>(out);
  for (const Part& part : parts_) {
    const Range wanted = rows.Intersect(part.rows).Shifted(-part.rows.begin);
    if (wanted.empty()) continue;
    for (const Range run :
         quant::RunsOf(std::span(part.stored_rows)
                           .subspan(wanted.begin, wanted.size()))) {
      RETURN_IF_ERROR(
          source_.Read(part.segment->tensor, run, columns_, dtype, next));
      next += run.size() * columns_.size() * SizeOf(dtype);
    }
  }
  return absl::OkStatus();
}

MatrixSource WeightSlice::AsMatrix(std::span<const int32_t> order) const {
  MatrixSource matrix = {.rows = rows_,
                         .columns = columns_.size(),
                         .stored = encoding().stored,
                         .format = encoding().format,
                         .scaling = encoding().scaling};
  if (encoding().layout == nullptr) {
    for (const Part& part : parts_) {
      for (const Range run : quant::RunsOf(std::span(part.stored_rows)))
        source_.WillRead(part.segment->tensor, run, columns_);
    }
    matrix.read = [this](Range rows, void* out) { return Read(rows, out); };
    return matrix;
  }
  const auto readers = std::make_shared<std::deque<quant::CodedReader>>();
  for (const Part& part : parts_)
    readers->emplace_back(source_, *part.segment->encoding.layout,
                          part.stored_rows, columns_, order);
  matrix.read_coded = [this, readers](Range rows, CodedRows out) {
    const int64_t groups = encoding().scaling.Groups(columns_.size());
    for (size_t i = 0; i < parts_.size(); ++i) {
      const Range wanted = rows.Intersect(parts_[i].rows);
      if (wanted.empty()) continue;
      const int64_t at = wanted.begin - rows.begin;
      RETURN_IF_ERROR((*readers)[i].Read(
          wanted.Shifted(-parts_[i].rows.begin),
          out.codes + at * columns_.size(), out.scales + at * groups,
          encoding().scaling.zeros ? out.zeros + at * groups : nullptr));
    }
    return absl::OkStatus();
  };
  return matrix;
}

absl::StatusOr<MatrixSource> WeightSlice::AsTransposedMatrix() const {
  ASSIGN_OR_RETURN(MatrixSource matrix, quant::IsCoded(encoding().format)
                                            ? TransposeCodes()
                                            : TransposeFloats());
  matrix.rows = columns_.size();
  matrix.columns = rows_;
  matrix.stored = encoding().stored;
  matrix.format = encoding().format;
  matrix.scaling = encoding().scaling;
  return matrix;
}

absl::StatusOr<MatrixSource> WeightSlice::TransposeFloats() const {
  const int64_t width = columns_.size();
  const int64_t size = SizeOf(encoding().stored);
  std::vector<std::byte> values(rows_ * width * size);
  if (const quant::StoredLayout* layout = encoding().layout.get()) {
    ASSIGN_OR_RETURN(
        const std::vector<float> floats,
        quant::Dequantize(source_, *layout, parts_.front().stored_rows));
    std::memcpy(values.data(), floats.data(), values.size());
  } else {
    RETURN_IF_ERROR(Read({0, rows_}, values.data()));
  }
  return MatrixSource{.read = [values = std::move(values), width, size](
                                  Range columns, void* out) {
    CopyColumns(values, width, size, columns, out);
    return absl::OkStatus();
  }};
}

absl::StatusOr<MatrixSource> WeightSlice::TransposeCodes() const {
  const quant::StoredLayout& layout = *encoding().layout;
  const quant::Scaling stored = layout.scaling();
  const int64_t width = columns_.size();
  const int64_t groups = stored.Groups(width);
  std::vector<uint8_t> codes(rows_ * width);
  std::vector<float> scales(rows_ * groups);
  std::vector<uint8_t> zeros(rows_ * groups);
  RETURN_IF_ERROR(
      quant::CodedReader(source_, layout, parts_.front().stored_rows, columns_,
                         {})
          .Read({0, rows_}, codes.data(), scales.data(), zeros.data()));
  const int64_t rows = rows_;
  const int64_t group_rows =
      encoding().scaling.group > 0 ? encoding().scaling.group : rows;
  return MatrixSource{.read_coded = [=](Range columns, CodedRows out) {
    CopyColumns(std::as_bytes(std::span(codes)), width, 1, columns, out.codes);
    for (int64_t column = columns.begin; column < columns.end; ++column) {
      for (int64_t row = 0; row < rows; row += group_rows) {
        const int64_t at =
            row * groups + (stored.group > 0 ? column / stored.group : 0);
        *out.scales++ = scales[at];
        if (stored.zeros) *out.zeros++ = zeros[at];
      }
    }
    return absl::OkStatus();
  }};
}

bool AreEncodedAlike(const model::Segment& a, const model::Segment& b) {
  const model::Encoding& x = a.encoding;
  const model::Encoding& y = b.encoding;
  // Only quantized segments have a coded format, and so both have a layout or
  // neither.
  return x.stored == y.stored && x.format == y.format &&
         x.scaling == y.scaling &&
         (x.layout == nullptr || x.layout->transform == y.layout->transform);
}

}  // namespace anyshard::loader
