#ifndef ANYSHARD_WORKER_WEIGHTS_FLOAT_READER_H_
#define ANYSHARD_WORKER_WEIGHTS_FLOAT_READER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>

#include "absl/status/status.h"
#include "common/checkpoint/tensor_source.h"
#include "common/model/model_spec.h"

namespace anyshard::loader {

// Copies `columns` of `values`, which has `width` of them, to the rows of
// `out`. An element has 1, 2 or 4 bytes, as `size` says.
void CopyColumns(std::span<const std::byte> values, int64_t width, int64_t size,
                 Range columns, void* out);

// Reads a slice of a segment that is stored as floats.
//
// If it is stored transposed, a strip of rows would be many tiny reads. The
// slice is then fetched whole, and kept for as long as the reader lives.
class FloatReader {
 public:
  // `rows` are those of the stored tensor, in any order, as the segment counts
  // them. All arguments are borrowed.
  FloatReader(const checkpoint::TensorSource& source,
              const model::Segment& segment, std::span<const int64_t> rows,
              Range columns)
      : source_(source), segment_(segment), rows_(rows), columns_(columns) {}

  // Tells the source that the whole slice will be read.
  void Announce() const;

  // Copies `strip`, a run of the slice's rows, as the encoding's stored type.
  // Thread-safe.
  absl::Status Read(Range strip, void* out);

 private:
  absl::Status FetchTransposed();

  const checkpoint::TensorSource& source_;
  const model::Segment& segment_;
  const std::span<const int64_t> rows_;
  const Range columns_;

  std::once_flag fetched_;
  absl::Status status_;
  Range held_;                               // From the first row to the last.
  std::unique_ptr<std::byte[]> transposed_;  // [columns, held]
};

}  // namespace anyshard::loader

#endif  // ANYSHARD_WORKER_WEIGHTS_FLOAT_READER_H_
