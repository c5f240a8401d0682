#include <cmath>

#include "kernels/reference/reference_ops.h"
#include "kernels/reference/values.h"

namespace anyshard::reference {
namespace {

// Divides each row of a square matrix by its sum, and transposes it.
void BalanceAndTranspose(std::vector<Vector>& matrix, double epsilon) {
  std::vector<Vector> result(matrix.size());
  for (const Vector& row : matrix) {
    double sum = epsilon;
    for (const double value : row) sum += value;
    for (size_t j = 0; j < row.size(); ++j) result[j].push_back(row[j] / sum);
  }
  matrix = result;
}

std::vector<Vector> StreamsOf(View streams, int64_t row, int64_t count) {
  std::vector<Vector> all(count);
  for (int64_t i = 0; i < count; ++i)
    all[i] = GetRow(HeadOf(streams, i, streams.columns / count), row);
  return all;
}

}  // namespace

void Execute(const ops::ReadStreams& args) {
  const int64_t n = args.spec.count;
  for (int64_t row = 0; row < args.streams.rows; ++row) {
    const Vector all = GetRow(args.streams, row);
    const double norm = std::sqrt(Dot(all, all, {0, std::ssize(all)}) /
                                      static_cast<double>(all.size()) +
                                  args.norm_epsilon);
    const auto logits = [&](int64_t run) {
      Vector values(n);
      for (int64_t i = 0; i < n; ++i)
        values[i] = Get(args.weights, row, run * n + i) / norm *
                        Get(args.scales, 0, run < 2 ? run : 2) +
                    Get(args.bases, 0, run * n + i);
      return values;
    };
    Vector reading = logits(0);
    for (double& value : reading) value = Sigmoid(value) + args.spec.epsilon;
    if (args.out)
      SetRow(args.out, row, Blend(reading, StreamsOf(args.streams, row, n)));
    if (args.weights.columns == n) {
      SetRow(args.weights, row, reading);
      continue;
    }
    Vector adding = logits(1);
    for (double& value : adding) value = 2 * Sigmoid(value);
    std::vector<Vector> matrix(n, Vector(n));
    for (int64_t i = 0; i < n; ++i) {
      const Vector softmax = Softmax(logits(2 + i));
      for (int64_t j = 0; j < n; ++j)
        matrix[j][i] = softmax[j] + args.spec.epsilon;
    }
    for (int pass = 1; pass < 2 * args.spec.rounds; ++pass)
      BalanceAndTranspose(matrix, args.spec.epsilon);

    matrix.insert(matrix.begin(), {reading, adding});
    for (int64_t run = 0; run < 2 + n; ++run)
      SetRow(HeadOf(args.weights, run, n), row, matrix[run]);
  }
}

void Execute(const ops::WriteStreams& args) {
  const int64_t n = args.count;
  for (int64_t row = 0; row < args.result.rows; ++row) {
    std::vector<Vector> terms = StreamsOf(args.streams, row, n);
    terms.insert(terms.begin(), GetRow(args.result, row));
    for (int64_t j = 0; j < n; ++j) {
      Vector weights(1 + n);
      for (int64_t i = 0; i <= n; ++i)
        weights[i] = Get(args.weights, row, (1 + i) * n + j);
      SetRow(HeadOf(args.streams, j, args.result.columns), row,
             Blend(weights, terms));
    }
  }
}

void Execute(const ops::SumStreams& args) {
  const int64_t n = args.streams.columns / args.out.columns;
  for (int64_t row = 0; row < args.out.rows; ++row) {
    const Vector weights = args.weights ? GetRow(args.weights, row)
                                        : Vector(n, 1 / static_cast<double>(n));
    SetRow(args.out, row, Blend(weights, StreamsOf(args.streams, row, n)));
  }
}

void Execute(const ops::AddToStreams& args) {
  for (int64_t row = 0; row < args.streams.rows; ++row) {
    for (int64_t i = 0; i < args.logits.columns; ++i) {
      const View stream = HeadOf(args.streams, i, args.value.columns);
      SetRow(stream, row,
             Blend({1, args.factor * Sigmoid(Get(args.logits, row, i))},
                   {GetRow(stream, row), GetRow(args.value, row)}));
    }
  }
}

void Execute(const ops::MatchStreams& args) {
  const int64_t width = args.streams.columns / args.out.columns;
  for (int64_t row = 0; row < args.out.rows; ++row) {
    for (int64_t i = 0; i < args.out.columns; ++i) {
      const auto normalized = [&](View x, View weight) {
        return Normalized(GetRow(HeadOf(x, i, width), row),
                          HeadOf(weight, i, width), args.epsilon);
      };
      const double dot =
          Dot(normalized(args.streams, args.stream_weight),
              normalized(args.keys, args.key_weight), {0, width}) /
          std::sqrt(width);
      Set(args.out, row, i,
          std::copysign(std::sqrt(std::max(std::fabs(dot), 1e-6)), dot));
    }
  }
}

void Execute(const ops::AttendToStreams& args) {
  const int64_t width = args.out.columns;
  for (int64_t row = 0; row < args.out.rows; ++row) {
    const std::vector<Vector> streams =
        StreamsOf(args.streams, row, args.streams.columns / width);
    Vector scores;
    for (const Vector& stream : streams)
      scores.push_back(Dot(Normalized(stream, args.norm_weight, args.epsilon),
                           GetRow(args.query, 0), {0, width}));
    SetRow(args.out, row, Blend(Softmax(scores), streams));
  }
}

}  // namespace anyshard::reference
