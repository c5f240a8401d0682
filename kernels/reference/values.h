// The arithmetic that the reference's operations share.

#ifndef ANYSHARD_KERNELS_REFERENCE_VALUES_H_
#define ANYSHARD_KERNELS_REFERENCE_VALUES_H_

#include <cstdint>
#include <vector>

#include "kernels/view.h"

namespace anyshard::reference {

using Vector = std::vector<double>;

double Get(View view, int64_t row, int64_t column);
// An F16 view gets NaN for what is beyond its range.
void Set(View view, int64_t row, int64_t column, double value);
Vector GetRow(View view, int64_t row);
void SetRow(View view, int64_t row, const Vector& values);
// The same for a part of a cache, with one of its CacheScales.
Vector GetCached(View cache, int64_t page, float scale);
void SetCached(View cache, int64_t page, Vector values, float scale);

View HeadOf(View view, int64_t head, int64_t dim);

double Dot(const Vector& a, const Vector& b, Range range);
double Sigmoid(double x);
double Silu(double x);
double Softplus(double x);

// To F32.
Vector Rounded(Vector x);
Vector Normalized(Vector x, View weight, double epsilon);
// Turns as many channels as there are `angles`, which are [cos | sin].
Vector Rotated(Vector x, const Vector& angles, bool interleaved);
Vector Softmax(Vector scores);
// The sum of `values`, each times its weight.
Vector Blend(const Vector& weights, const std::vector<Vector>& values);

// The indices of `scores` from the greatest down. Ties go to the lower index,
// and NaN comes last.
std::vector<int32_t> Ranking(const Vector& scores);

}  // namespace anyshard::reference

#endif  // ANYSHARD_KERNELS_REFERENCE_VALUES_H_
