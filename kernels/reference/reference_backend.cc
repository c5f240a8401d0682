#include "kernels/reference/reference_backend.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/reference/reference_attention.h"
#include "kernels/reference/reference_latent.h"
#include "kernels/reference/reference_matmul.h"
#include "kernels/reference/reference_recurrent.h"
#include "kernels/reference/reference_routing.h"
#include "kernels/reference/reference_sampling.h"
#include "kernels/reference/values.h"

namespace anyshard::reference {
namespace {

class HostBuffer final : public Buffer {
 public:
  explicit HostBuffer(int64_t bytes) : words_(new double[bytes / 8 + 1]()) {}
  void* address() const override { return words_.get(); }

 private:
  std::unique_ptr<double[]> words_;
};

void CopyRows(View from, View to) {
  const int64_t size = SizeOf(from.dtype);
  for (int64_t row = 0; row < from.rows && from.columns > 0; ++row) {
    std::memcpy(to.Rows({row, row + 1}).address,
                from.Rows({row, row + 1}).address, from.columns * size);
  }
}

class ReferenceBackend final : public Backend {
 public:
  std::string Describe() const override { return "reference"; }

  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes) override {
    return std::make_unique<HostBuffer>(bytes);
  }

  absl::StatusOr<std::unique_ptr<Matrix>> Load(
      const MatrixSource& source) override {
    return LoadMatrix(source);
  }

  absl::StatusOr<std::shared_ptr<const InputTransform>> LoadTransform(
      const TransformSource& source) override {
    return MakeTransform(source);
  }

  absl::StatusOr<std::unique_ptr<MatrixSet>> MakeSet(
      std::span<const Matrix* const> matrices, int64_t choices) override {
    return MakeMatrixSet(matrices, choices);
  }

  void Upload(const void* host, View to) override {
    CopyRows(
        View::Dense(const_cast<void*>(host), to.dtype, to.rows, to.columns),
        to);
  }

  void Download(View from, void* host) override {
    CopyRows(from, View::Dense(host, from.dtype, from.rows, from.columns));
  }

  void Zero(View dense) override {
    std::fill_n(dense.Row<char>(0), dense.bytes(), 0);
  }

  void Copy(View from, View to) override { CopyRows(from, to); }

  absl::Status Synchronize() override { return absl::OkStatus(); }

  void Embed(const Matrix& table, Range held, View tokens, View last_tokens,
             View out) override {
    for (int64_t row = 0; row < out.rows; ++row) {
      int32_t token = tokens.Record<int32_t>(row);
      if (token < 0) token = last_tokens.Record<int32_t>(-1 - token);
      SetRow(out, row,
             held.Contains(token) ? Rounded(RowOf(table, token - held.begin))
                                  : Vector(out.columns));
    }
  }

  void GatherRows(View x, View indices, View out) override {
    for (int64_t row = 0; row < out.rows; ++row)
      SetRow(out, row, GetRow(x, indices.Record<int32_t>(row)));
  }

  void RmsNorm(View x, View weight, float epsilon, View out) override {
    for (int64_t row = 0; row < x.rows; ++row)
      SetRow(out, row, Normalized(GetRow(x, row), weight, epsilon));
  }

  void MatMul(View x, const Matrix& weights, View bias, View out) override {
    Multiply(x, weights, bias, 0, out);
  }

  void PartialMatMul(View x, const Matrix& weights, int64_t atom,
                     View out) override {
    Multiply(x, weights, {}, out.dtype == DType::kF64 ? atom : 0, out);
  }

  void GroupedMatMul(const GroupedMatMulArgs& args) override {
    MultiplyGrouped(args);
  }

  void AddToResidual(View sum, View bias, View residual, View overflows,
                     const NextNorm& next) override {
    for (int64_t row = 0; row < sum.rows; ++row) {
      for (int64_t i = 0; i < sum.columns; ++i) {
        const double value = Get(sum, row, i);
        if (sum.dtype == DType::kF64 && !(std::fabs(value) < kSumLimit))
          ++overflows.Record<int32_t>(0);
        const double branch =
            static_cast<float>(value) + (bias ? Get(bias, 0, i) : 0.0);
        Set(residual, row, i, Get(residual, row, i) + branch);
      }
    }
    if (next.weight) RmsNorm(residual, next.weight, next.epsilon, next.out);
  }

  void SiluGate(View gate_up, View out) override {
    for (int64_t row = 0; row < out.rows; ++row) {
      for (int64_t i = 0; i < out.columns; ++i) {
        const double gate = Get(gate_up, row, i);
        const double up = Get(gate_up, row, out.columns + i);
        Set(out, row, i, Silu(gate) * up);
      }
    }
  }

  void Gate(Activation activation, View gate, View x) override {
    for (int64_t row = 0; row < x.rows; ++row) {
      for (int64_t i = 0; i < x.columns; ++i) {
        double factor = Get(gate, row, gate.columns == 1 ? 0 : i);
        if (activation == Activation::kSigmoid) factor = Sigmoid(factor);
        if (activation == Activation::kSilu) factor = Silu(factor);
        Set(x, row, i, Get(x, row, i) * factor);
      }
    }
  }

  void Route(const model::RouterSpec& router, View logits, View bias,
             View experts, View weights) override {
    reference::Route(router, logits, bias, experts, weights);
  }

  void RopeAngles(View positions, View frequencies, float magnitude,
                  View out) override {
    const int64_t half = out.columns / 2;
    for (int64_t row = 0; row < out.rows; ++row) {
      for (int64_t i = 0; i < half; ++i) {
        const double angle = Get(positions, row, 0) * Get(frequencies, 0, i);
        Set(out, row, i, magnitude * std::cos(angle));
        Set(out, row, half + i, magnitude * std::sin(angle));
      }
    }
  }

  void RopeAndCache(const RopeAndCacheArgs& args) override {
    reference::RopeAndCache(args);
  }

  void Attention(const AttentionArgs& args) override {
    reference::Attention(args);
  }

  LatentOps& latent() override { return *latent_; }
  RecurrentOps& recurrent() override { return *recurrent_; }
  SamplingOps& sampling() override { return *sampling_; }

 private:
  const std::unique_ptr<LatentOps> latent_ = MakeLatentOps();
  const std::unique_ptr<RecurrentOps> recurrent_ = MakeRecurrentOps();
  const std::unique_ptr<SamplingOps> sampling_ = MakeSamplingOps();
};

}  // namespace

std::unique_ptr<Backend> MakeBackend() {
  return std::make_unique<ReferenceBackend>();
}

}  // namespace anyshard::reference
