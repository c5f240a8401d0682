#include "kernels/cpu/prepared_inputs.h"

#include <algorithm>
#include <numeric>

namespace anyshard::cpu {
namespace {

// Threads share even one token's transform, in pieces of this many columns.
constexpr int64_t kTransformColumns = 512;

}  // namespace

void PreparedInputs::Clear() {
  rows_.clear();
  bytes_ = 0;
}

int64_t PreparedInputs::Add(const CpuMatrix& matrix, const float* x) {
  rows_.push_back({&matrix, x, bytes_});
  const int64_t size = CeilDiv(matrix.packed.columns, quant::kQuantBlock) *
                       matrix.kernel.block_bytes;
  // An odd number of cache lines keeps a tile's rows in different cache sets.
  bytes_ += (CeilDiv(size, kCacheLine) | 1) * kCacheLine;
  return rows_.back().offset;
}

const std::byte* PreparedInputs::Prepare() {
  auto* out = prepared_.Take<std::byte>(bytes_);
  pieces_.clear();
  int64_t cost = 0;
  for (Range rows; rows.end < std::ssize(rows_);) {
    rows = {rows.end, rows.end + 1};
    const CpuMatrix& matrix = *rows_[rows.begin].matrix;
    const int64_t columns = matrix.packed.columns;
    int64_t step = columns;
    if (matrix.transform != nullptr) {
      while (rows.end < std::ssize(rows_) &&
             rows.size() < Transform::kMaxTokens &&
             rows_[rows.end].matrix->ReadsAs(matrix))
        ++rows.end;
      step = RoundUp(kTransformColumns,
                     std::lcm(matrix.transform->group(), quant::kQuantBlock));
      cost += rows.size() * columns * matrix.transform->cost();
    }
    cost += rows.size() * columns;
    for (int64_t first = 0; first < columns; first += step)
      pieces_.push_back({rows, {first, std::min(columns, first + step)}});
  }
  if (pieces_.empty()) return out;
  pool_.For(std::ssize(pieces_), cost / std::ssize(pieces_),
            [&](int64_t i, int thread) {
              Fill(pieces_[i], transformed_[thread], out);
            });
  return out;
}

void PreparedInputs::Fill(const Piece& piece, Scratch& scratch,
                          std::byte* out) const {
  const Row* rows = &rows_[piece.rows.begin];
  const CpuMatrix& matrix = *rows[0].matrix;
  const int64_t width = piece.columns.size();
  if (matrix.transform == nullptr)
    return matrix.kernel.prepare(rows[0].x, width, out + rows[0].offset);

  const float* tokens[Transform::kMaxTokens];
  const int64_t count = piece.rows.size();
  for (int64_t t = 0; t < count; ++t) tokens[t] = rows[t].x;
  float* transformed = scratch.Take(count * width);
  matrix.transform->Apply({tokens, tokens + count}, piece.columns, transformed);
  out += piece.columns.begin / quant::kQuantBlock * matrix.kernel.block_bytes;
  for (int64_t t = 0; t < count; ++t)
    matrix.kernel.prepare(&transformed[t * width], width, out + rows[t].offset);
}

}  // namespace anyshard::cpu
