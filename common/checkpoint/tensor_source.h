#ifndef ANYSHARD_COMMON_CHECKPOINT_TENSOR_SOURCE_H_
#define ANYSHARD_COMMON_CHECKPOINT_TENSOR_SOURCE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "common/base/dtype.h"
#include "common/base/range.h"

namespace anyshard::checkpoint {

// Where a rank's weights come from. Thread-safe.
class TensorSource {
 public:
  virtual ~TensorSource() = default;

  // Copies a box of the tensor `name` to `out`, row after row without gaps, as
  // `dtype`: either its stored type or F32. Columns index the last dimension
  // and rows all the others, but a vector is one column. Where the box is very
  // narrow, the bytes between its rows may be read and dropped, but only those
  // in pages that the box touches anyway.
  virtual absl::Status Read(absl::string_view name, Range rows, Range columns,
                            DType dtype, void* out) const = 0;

  // Likewise for a tensor of any type, taken as rows of `row_bytes` bytes.
  virtual absl::Status ReadBytes(absl::string_view name, int64_t row_bytes,
                                 Range rows, Range bytes, void* out) const = 0;

  // These announce that all of a box is about to be read once, in any number of
  // strips. A source that is a round trip away then fetches ahead, so a wrapper
  // has to pass them on. They do not block.
  virtual void WillRead(absl::string_view /*name*/, Range /*rows*/,
                        Range /*columns*/) const {}
  virtual void WillReadBytes(absl::string_view /*name*/, int64_t /*row_bytes*/,
                             Range /*rows*/, Range /*bytes*/) const {}
};

}  // namespace anyshard::checkpoint

#endif  // ANYSHARD_COMMON_CHECKPOINT_TENSOR_SOURCE_H_
