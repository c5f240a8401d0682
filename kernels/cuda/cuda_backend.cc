#include "kernels/cuda/cuda_backend.h"

#include <string>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "kernels/cuda/attention.h"
#include "kernels/cuda/blas.h"
#include "kernels/cuda/context.h"
#include "kernels/cuda/graphs.h"
#include "kernels/cuda/grouped_matmul.h"
#include "kernels/cuda/matmul.h"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/packing.h"
#include "kernels/cuda/rows.h"
#include "kernels/cuda/status.h"
#include "kernels/cuda/transfers.h"
#include "kernels/cuda/weights.h"

namespace anyshard::cuda {
namespace {

class Dispatcher final : public CudaBackend {
 public:
  Dispatcher(std::unique_ptr<Context> context,
             std::unique_ptr<Transfers> transfers, std::unique_ptr<Blas> blas)
      : context_(std::move(context)),
        transfers_(std::move(transfers)),
        blas_(std::move(blas)),
        loader_(*context_, *transfers_),
        graphs_(*context_) {}

  std::string Describe() const override {
    const cudaDeviceProp& device = context_->device();
    return absl::StrFormat("cuda, %s, sm_%d%d", device.name, device.major,
                           device.minor);
  }

  cudaStream_t stream() const override { return context_->stream(); }

  absl::Status Adopt(const Matrix& matrix) override {
    return Reserve(LayoutOf(matrix));
  }

  void SetWatchdog(std::function<absl::Status()> poll) override {
    if (!poll) return context_->SetWatchdog(nullptr);
    context_->SetWatchdog([this, poll = std::move(poll)] {
      absl::Status status = poll();
      // NCCL keeps a communicator for as long as a graph refers to it.
      if (!status.ok()) graphs_.Forget();
      return status;
    });
  }

  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes) override {
    ASSIGN_OR_RETURN(std::unique_ptr<Buffer> buffer, context_->Allocate(bytes));
    if (bytes > 0)
      RETURN_IF_ERROR(
          CUDA_STATUS(cudaMemsetAsync(buffer->address(), 0, bytes, stream())));
    return buffer;
  }

  absl::StatusOr<std::unique_ptr<Matrix>> Load(
      const MatrixSource& source) override {
    ASSIGN_OR_RETURN(std::unique_ptr<CudaMatrix> matrix, loader_.Load(source));
    RETURN_IF_ERROR(Reserve(matrix->layout));
    return matrix;
  }

  absl::StatusOr<std::shared_ptr<const InputTransform>> LoadTransform(
      const TransformSource& source) override {
    return loader_.LoadTransform(source);
  }

  absl::StatusOr<std::unique_ptr<MatrixSet>> MakeSet(
      std::span<const Matrix* const> matrices, int64_t choices) override {
    ASSIGN_OR_RETURN(std::unique_ptr<CudaSet> set,
                     loader_.MakeSet(matrices, choices));
    RETURN_IF_ERROR(Reserve(*set));
    return set;
  }

  void Upload(const void* host, View to) override {
    context_->Check(transfers_->Upload(host, to));
  }

  void Download(View from, void* host) override {
    context_->Check(transfers_->Download(from, host));
  }

  void Zero(View dense) override {
    if (dense.size() > 0)
      context_->Check(CUDA_STATUS(
          cudaMemsetAsync(dense.address, 0, dense.bytes(), stream())));
  }

  void Copy(View from, View to) override {
    context_->Check(CopyView(from, to, cudaMemcpyDeviceToDevice, stream()));
  }

  absl::Status Synchronize() override {
    context_->Check(transfers_->Finish());
    // Kernels take memory too, when they are first launched.
    return context_->WithSizes(context_->TakeStatus());
  }

  absl::Status Repeat(uint64_t key,
                      absl::FunctionRef<absl::Status()> queue) override {
    return context_->WithSizes(graphs_.Repeat(key, queue));
  }

  void CountSent(int64_t bytes) override { graphs_.CountSent(bytes); }
  int64_t bytes_sent() const override { return graphs_.bytes_sent(); }
  int64_t graph_replays() const override { return graphs_.replays(); }

  void ForgetRepeats() override { graphs_.Forget(); }

  void Embed(const Matrix& table, Range held, View tokens, View last_tokens,
             View out) override {
    context_->Check(CUDA_STATUS(
        EmbedRows(LayoutOf(table), held, tokens, last_tokens, out, stream())));
  }

  void MatMul(View x, const Matrix& weights, View bias, View out) override {
    context_->Check(Multiply({.x = x,
                              .weights = LayoutOf(weights),
                              .bias = bias.Row<float>(0),
                              .out = out},
                             *context_, blas_.get()));
  }

  void PartialMatMul(View x, const Matrix& weights, int64_t atom,
                     View out) override {
    const DeviceMatrix& layout = LayoutOf(weights);
    ANYSHARD_CHECK(atom > 0 && (IsFloat(layout.element) || atom % kStep == 0));
    context_->Check(
        Multiply({.x = x, .weights = layout, .atom = atom, .out = out},
                 *context_, blas_.get()));
  }

  void GroupedMatMul(const GroupedMatMulArgs& args) override {
    context_->Check(MultiplyGrouped(args, *context_));
  }

  void GatherRows(View x, View indices, View out) override {
    CUDA_QUEUE(*context_, GatherRows, x, indices, out);
  }

  void RmsNorm(View x, View weight, float epsilon, View out) override {
    CUDA_QUEUE(*context_, RmsNorm, x, weight, epsilon, out);
  }

  void AddToResidual(View sum, View bias, View residual, View overflows,
                     const NextNorm& next) override {
    CUDA_QUEUE(*context_, AddToResidual, sum, bias, residual, overflows, next);
  }

  void SiluGate(View gate_up, View out) override {
    CUDA_QUEUE(*context_, SiluGate, gate_up, out);
  }

  void Gate(Activation activation, View gate, View x) override {
    CUDA_QUEUE(*context_, Gate, activation, gate, x);
  }

  void Route(const model::RouterSpec& router, View logits, View bias,
             View experts, View weights) override {
    CUDA_QUEUE(*context_, Route, router, logits, bias, experts, weights);
  }

  void RopeAngles(View positions, View frequencies, float magnitude,
                  View out) override {
    CUDA_QUEUE(*context_, RopeAngles, positions, frequencies, magnitude, out);
  }

  void RopeAndCache(const RopeAndCacheArgs& args) override {
    CUDA_QUEUE(*context_, RopeAndCache, args);
  }

  void Attention(const AttentionArgs& args) override {
    CUDA_QUEUE(*context_, Attention, args);
  }

  LatentOps& latent() override { return *latent_; }
  RecurrentOps& recurrent() override { return *recurrent_; }
  SamplingOps& sampling() override { return *sampling_; }

 private:
  template <typename Weights>
  absl::Status Reserve(const Weights& weights) {
    RETURN_IF_ERROR(ReserveScratchFor(weights, *context_));
    // Graphs use the scratch of their time. They cannot be dropped here:
    // ranks must agree on which collectives they replay.
    if (graphs_.empty()) context_->FreeOldScratch();
    return absl::OkStatus();
  }

  const std::unique_ptr<Context> context_;
  const std::unique_ptr<Transfers> transfers_;
  const std::unique_ptr<Blas> blas_;  // Null in exact mode.
  WeightLoader loader_;
  Graphs graphs_;
  const std::unique_ptr<LatentOps> latent_ = MakeLatentOps(*context_);
  const std::unique_ptr<RecurrentOps> recurrent_ = MakeRecurrentOps(*context_);
  const std::unique_ptr<SamplingOps> sampling_ = MakeSamplingOps(*context_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<CudaBackend>> MakeBackend(
    const BackendOptions& options) {
  ASSIGN_OR_RETURN(std::unique_ptr<Context> context, Context::Create(options));
  ASSIGN_OR_RETURN(std::unique_ptr<Transfers> transfers,
                   Transfers::Create(*context));
  std::unique_ptr<Blas> blas;
  if (!options.exact) {
    ASSIGN_OR_RETURN(blas, Blas::Create(*context));
  }
  return std::make_unique<Dispatcher>(std::move(context), std::move(transfers),
                                      std::move(blas));
}

}  // namespace anyshard::cuda
