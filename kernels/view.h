#ifndef ANYSHARD_KERNELS_VIEW_H_
#define ANYSHARD_KERNELS_VIEW_H_

#include <cstddef>
#include <cstdint>

#include "common/base/dtype.h"
#include "common/base/range.h"

namespace anyshard {

// A borrowed two-dimensional window on device memory. Only a Backend or a
// Collective may dereference `address`. A default View stands for "none".
struct View {
  void* address = nullptr;
  DType dtype = DType::kF32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;  // Elements from one row to the next.

  static View Dense(void* address, DType dtype, int64_t rows, int64_t columns) {
    return {address, dtype, rows, columns, columns};
  }

  explicit operator bool() const { return address != nullptr; }
  int64_t size() const { return rows * columns; }
  int64_t bytes() const { return size() * SizeOf(dtype); }

  View Rows(Range range) const {
    return {Offset(range.begin * stride), dtype, range.size(), columns, stride};
  }
  View Columns(Range range) const {
    return {Offset(range.begin), dtype, rows, range.size(), stride};
  }

  // A view of one row as `count` rows that are all the same. Any other as it
  // is.
  View Repeated(int64_t count) const {
    return rows == 1 ? View{address, dtype, count, columns, 0} : *this;
  }

  // For back ends.
  template <typename T>
  T* Row(int64_t row) const {
    return static_cast<T*>(address) + row * stride;
  }
  // A row of an I32 view, as the struct that it holds.
  template <typename T>
  T& Record(int64_t row) const {
    return *reinterpret_cast<T*>(Row<int32_t>(row));
  }

 private:
  void* Offset(int64_t elements) const {
    return static_cast<std::byte*>(address) + elements * SizeOf(dtype);
  }
};

}  // namespace anyshard

#endif  // ANYSHARD_KERNELS_VIEW_H_
