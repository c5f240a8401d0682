#include "kernels/reference/values.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/base/status.h"

namespace anyshard::reference {

double Get(View view, int64_t row, int64_t column) {
  switch (view.dtype) {
    case DType::kF32:
      return view.Row<float>(row)[column];
    case DType::kF16:
      return F16ToFloat(view.Row<uint16_t>(row)[column]);
    case DType::kBF16:
      return Bf16ToFloat(view.Row<uint16_t>(row)[column]);
    case DType::kF64:
      return view.Row<double>(row)[column];
    case DType::kE4M3:
      return E4M3ToFloat(view.Row<uint8_t>(row)[column]);
    case DType::kI32:
      break;
  }
  return view.Row<int32_t>(row)[column];
}

void Set(View view, int64_t row, int64_t column, double value) {
  const auto narrow = static_cast<float>(value);
  if (view.dtype == DType::kF64) {
    view.Row<double>(row)[column] = value;
  } else if (view.dtype == DType::kF32) {
    view.Row<float>(row)[column] = narrow;
  } else if (view.dtype == DType::kE4M3) {
    view.Row<uint8_t>(row)[column] = FloatToE4M3(narrow);
  } else {
    ANYSHARD_CHECK(view.dtype == DType::kF16);
    view.Row<uint16_t>(row)[column] =
        FloatToF16(std::abs(narrow) > kMaxF16 ? NAN : narrow);
  }
}

Vector GetRow(View view, int64_t row) {
  Vector values(view.columns);
  for (int64_t i = 0; i < view.columns; ++i) values[i] = Get(view, row, i);
  return values;
}

void SetRow(View view, int64_t row, const Vector& values) {
  for (int64_t i = 0; i < view.columns; ++i) Set(view, row, i, values[i]);
}

Vector GetCached(View cache, int64_t page, float scale) {
  Vector values = GetRow(cache, page);
  if (cache.dtype != DType::kE4M3) return values;
  for (double& value : values) value *= scale;
  return values;
}

void SetCached(View cache, int64_t page, Vector values, float scale) {
  if (cache.dtype == DType::kE4M3) {
    for (double& value : values) value = static_cast<float>(value) / scale;
  }
  SetRow(cache, page, values);
}

double Dot(const Vector& a, const Vector& b, Range range) {
  return std::inner_product(a.begin() + range.begin, a.begin() + range.end,
                            b.begin() + range.begin, 0.0);
}

Vector Normalized(Vector x, View weight, double epsilon) {
  const int64_t size = std::ssize(x);
  const double mean_square = Dot(x, x, {0, size}) / static_cast<double>(size);
  for (int64_t i = 0; i < size; ++i)
    x[i] *= (weight ? Get(weight, 0, i) : 1) / std::sqrt(mean_square + epsilon);
  return x;
}

View HeadOf(View view, int64_t head, int64_t dim) {
  return view.Columns(Range{head, head + 1}.Scaled(dim));
}

double Softplus(double x) {
  return std::max(x, 0.0) + std::log1p(std::exp(-std::fabs(x)));
}

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double Silu(double x) { return x / (1 + std::exp(-x)); }

Vector Rounded(Vector x) {
  for (double& value : x) value = static_cast<float>(value);
  return x;
}

Vector Rotated(Vector x, const Vector& angles, bool interleaved) {
  const size_t pairs = angles.size() / 2;
  for (size_t i = 0; i < pairs; ++i) {
    double& first = x[interleaved ? 2 * i : i];
    double& second = x[interleaved ? 2 * i + 1 : pairs + i];
    const double cos = angles[i];
    const double sin = angles[pairs + i];
    const double turned = first * cos - second * sin;
    second = second * cos + first * sin;
    first = turned;
  }
  return x;
}

Vector Softmax(Vector scores) {
  const double peak = *std::max_element(scores.begin(), scores.end());
  for (double& score : scores) score = std::exp(score - peak);
  const double total = std::accumulate(scores.begin(), scores.end(), 0.0);
  for (double& score : scores) score /= total;
  return scores;
}

Vector Blend(const Vector& weights, const std::vector<Vector>& values) {
  Vector sum(values[0].size());
  for (size_t j = 0; j < values.size(); ++j) {
    for (size_t i = 0; i < sum.size(); ++i) sum[i] += weights[j] * values[j][i];
  }
  return sum;
}

std::vector<int32_t> Ranking(const Vector& scores) {
  std::vector<int32_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int32_t a, int32_t b) {
    return std::isnan(scores[b]) ? !std::isnan(scores[a])
                                 : scores[a] > scores[b];
  });
  return order;
}

}  // namespace anyshard::reference
