// Matmuls on tables.

#ifndef ANYSHARD_TESTS_KERNELS_PRODUCTS_H_
#define ANYSHARD_TESTS_KERNELS_PRODUCTS_H_

#include <cmath>

#include "tests/kernels/device.h"

namespace anyshard {

inline Table Multiply(Device& device, const Table& x, const Matrix& weights,
                      int64_t outputs, View bias = {}) {
  const View out = device.Blank(x.rows, outputs);
  device->Run(ops::MatMul{device.Put(x), weights, bias, out});
  return device.Get(out);
}

inline Table Partial(Device& device, const Table& x, const Matrix& weights,
                     int64_t outputs, int64_t atom, DType dtype = DType::kF64) {
  const View out = device.Blank(x.rows, outputs, dtype);
  device->Run(ops::PartialMatMul{device.Put(x), weights, atom, out});
  return device.Get(out);
}

// Activations that narrowing leaves as they are, so that no slack is needed.
inline Table AlreadyNarrow(Random& random, int64_t rows, int64_t columns) {
  constexpr int64_t kLeastBlock =
      quant::InputGranule(quant::WeightFormat::kNvFp4);
  Table x(rows, columns);
  for (int64_t t = 0; t < rows; ++t) {
    for (int64_t k = 0; k < columns; ++k) {
      const int64_t code = k % kLeastBlock == 0 ? 127 : random.Below(255) - 127;
      x(t, k) =
          std::ldexp(code, -6 - static_cast<int>(k / quant::kQuantBlock % 3));
    }
  }
  return x;
}

}  // namespace anyshard

#endif  // ANYSHARD_TESTS_KERNELS_PRODUCTS_H_
