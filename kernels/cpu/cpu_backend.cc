#include "kernels/cpu/cpu_backend.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/cpu/arena.h"
#include "kernels/cpu/cpu_attention.h"
#include "kernels/cpu/cpu_latent.h"
#include "kernels/cpu/cpu_matrix.h"
#include "kernels/cpu/cpu_recurrent.h"
#include "kernels/cpu/cpu_sampling.h"
#include "kernels/cpu/multiplier.h"
#include "kernels/cpu/routing.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/cpu/trigonometry.h"

namespace anyshard::cpu {
namespace {

void CopyRows(View from, View to) {
  if (from.columns == 0) return;
  for (int64_t row = 0; row < from.rows; ++row) {
    std::memcpy(to.Rows({row, row + 1}).address,
                from.Rows({row, row + 1}).address,
                from.columns * SizeOf(from.dtype));
  }
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const BackendOptions& options)
      : kernels_(*options.kernels),
        narrow_(options.narrow_activations),
        pool_(options.threads, options.spin),
        multiplier_(kernels_, pool_),
        attention_(kernels_, pool_),
        latent_(MakeLatentOps(kernels_, pool_)),
        recurrent_(MakeRecurrentOps(kernels_, pool_)),
        sampling_(MakeSamplingOps(kernels_, pool_)),
        row_scratch_(options.threads) {}

  std::string Describe() const override {
    return absl::StrFormat("cpu, %s, %d thread%s", kernels_.name,
                           pool_.threads(), pool_.threads() == 1 ? "" : "s");
  }

  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes) override {
    return arena_.Allocate(bytes);
  }

  absl::StatusOr<std::unique_ptr<Matrix>> Load(
      const MatrixSource& source) override {
    return LoadMatrix(source, kernels_.matmul(source.format, narrow_), arena_,
                      pool_);
  }

  absl::StatusOr<std::shared_ptr<const InputTransform>> LoadTransform(
      const TransformSource& source) override {
    return std::make_shared<Transform>(source);
  }

  absl::StatusOr<std::unique_ptr<MatrixSet>> MakeSet(
      std::span<const Matrix* const> matrices, int64_t /*choices*/) override {
    auto set = std::make_unique<CpuMatrixSet>();
    set->matrices.assign(matrices.begin(), matrices.end());
    return set;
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
    std::memset(dense.address, 0, dense.bytes());
  }
  void Copy(View from, View to) override {
    // A row may be a whole recurrent state, so threads share rows too.
    constexpr int64_t kRun = 16384;
    const int64_t runs = CeilDiv(from.columns, kRun);
    pool_.For(from.rows * runs, std::min(from.columns, kRun),
              [&](int64_t i, int) {
                const Range row = {i / runs, i / runs + 1};
                const Range columns =
                    Range{i % runs, i % runs + 1}.Scaled(kRun).Intersect(
                        {0, from.columns});
                CopyRows(from.Rows(row).Columns(columns),
                         to.Rows(row).Columns(columns));
              });
  }
  absl::Status Synchronize() override { return absl::OkStatus(); }

  void Embed(const Matrix& table, Range held, View tokens, View last_tokens,
             View out) override {
    pool_.For(out.rows, out.columns, [&](int64_t t, int thread) {
      int32_t token = *tokens.Row<int32_t>(t);
      if (token < 0) token = *last_tokens.Row<int32_t>(-1 - token);
      std::vector<float>& row = row_scratch_[thread];
      row.assign(out.columns, 0);
      if (held.Contains(token))
        UnpackRow(CpuMatrix::Of(table).packed, token - held.begin, row.data());
      if (out.dtype == DType::kF64) {
        std::copy(row.begin(), row.end(), out.Row<double>(t));
      } else {
        std::copy(row.begin(), row.end(), out.Row<float>(t));
      }
    });
  }

  void GatherRows(View x, View indices, View out) override {
    pool_.For(out.rows, out.columns, [&](int64_t i, int) {
      std::copy_n(x.Row<float>(*indices.Row<int32_t>(i)), out.columns,
                  out.Row<float>(i));
    });
  }

  void RmsNorm(View x, View weight, float epsilon, View out) override {
    pool_.For(x.rows, x.columns, [&](int64_t t, int) {
      kernels_.rms_norm(x.Row<float>(t), weight.Row<float>(0), epsilon,
                        x.columns, out.Row<float>(t));
    });
  }

  void MatMul(View x, const Matrix& weights, View bias, View out) override {
    multiplier_.Multiply(x, CpuMatrix::Of(weights), bias, 0, out);
  }

  void PartialMatMul(View x, const Matrix& weights, int64_t atom,
                     View out) override {
    multiplier_.Multiply(x, CpuMatrix::Of(weights), {}, atom, out);
  }

  void GroupedMatMul(const GroupedMatMulArgs& args) override {
    multiplier_.MultiplyGrouped(args);
  }

  void AddToResidual(View sum, View bias, View residual, View overflows,
                     const NextNorm& next) override {
    pool_.For(sum.rows, sum.columns, [&](int64_t t, int) {
      const int64_t count = kernels_.add_to_residual(
          sum.Rows({t, t + 1}).address, sum.dtype, bias.Row<float>(0),
          sum.columns, residual.Row<float>(t));
      if (count != 0)
        std::atomic_ref(*overflows.Row<int32_t>(0)) +=
            static_cast<int32_t>(count);
      if (next.weight)
        kernels_.rms_norm(residual.Row<float>(t), next.weight.Row<float>(0),
                          next.epsilon, sum.columns, next.out.Row<float>(t));
    });
  }

  void SiluGate(View gate_up, View out) override {
    pool_.For(out.rows, gate_up.columns, [&](int64_t t, int) {
      const float* gate = gate_up.Row<float>(t);
      kernels_.silu_gate(gate, gate + out.columns, out.columns,
                         out.Row<float>(t));
    });
  }

  void Gate(Activation activation, View gate, View x) override {
    pool_.For(x.rows, x.columns, [&](int64_t t, int) {
      kernels_.gate(activation, gate.Row<float>(t), gate.columns == 1,
                    x.columns, x.Row<float>(t));
    });
  }

  void Route(const model::RouterSpec& router, View logits, View bias,
             View experts, View weights) override {
    constexpr int64_t kRankingCost = 16;
    pool_.For(logits.rows, logits.columns * kRankingCost, [&](int64_t t, int) {
      RouteToken(kernels_, router, logits.Row<float>(t), bias.Row<float>(0),
                 logits.columns, experts.Row<int32_t>(t),
                 weights.Row<float>(t));
    });
  }

  void RopeAngles(View positions, View frequencies, float magnitude,
                  View out) override {
    constexpr int64_t kSineCost = 64;
    const int64_t pairs = frequencies.columns;
    pool_.For(out.rows, pairs * kSineCost, [&](int64_t t, int) {
      for (int64_t i = 0; i < pairs; ++i) {
        // The angle is F32, as in training.
        const Turn turn =
            TurnBy(static_cast<float>(*positions.Row<int32_t>(t)) *
                   frequencies.Row<float>(0)[i]);
        out.Row<float>(t)[i] = turn.cos * magnitude;
        out.Row<float>(t)[pairs + i] = turn.sin * magnitude;
      }
    });
  }

  void RopeAndCache(const RopeAndCacheArgs& args) override {
    attention_.RopeAndCache(args);
  }
  void Attention(const AttentionArgs& args) override {
    attention_.Attend(args);
  }

  LatentOps& latent() override { return *latent_; }
  RecurrentOps& recurrent() override { return *recurrent_; }
  SamplingOps& sampling() override { return *sampling_; }

 private:
  const KernelSet& kernels_;
  const bool narrow_;
  ThreadPool pool_;
  Multiplier multiplier_;
  PagedAttention attention_;
  const std::unique_ptr<LatentOps> latent_;
  const std::unique_ptr<RecurrentOps> recurrent_;
  const std::unique_ptr<SamplingOps> sampling_;
  Arena arena_;
  std::vector<std::vector<float>> row_scratch_;
};

}  // namespace

std::unique_ptr<Backend> MakeBackend(const BackendOptions& options) {
  return std::make_unique<CpuBackend>(options);
}

}  // namespace anyshard::cpu
