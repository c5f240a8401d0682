#ifndef ANYSHARD_WORKER_PROFILE_TRACED_BACKEND_H_
#define ANYSHARD_WORKER_PROFILE_TRACED_BACKEND_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "kernels/backend.h"
#include "worker/profile/timeline.h"

namespace anyshard::profile {

// Gives each operation of another Backend a span. For that to be the time that
// the device took, it waits for each, and never has a Repeat replayed.
class TracedBackend final : public Backend,
                            private LatentOps,
                            private RecurrentOps,
                            private SamplingOps {
 public:
  // Borrows both arguments.
  TracedBackend(Backend& inner, Timeline& timeline)
      : inner_(inner), timeline_(timeline) {}

  // Lasts as long as the object, and then until the device has done what was
  // queued meanwhile. A failure in that is kept for Synchronize.
  class Operation {
   public:
    Operation(TracedBackend& owner, Timeline::Kind kind, const char* name,
              const Timeline::Args& args)
        : owner_(owner), span_(&owner.timeline_, kind, name, args) {}
    ~Operation() { owner_.failure_.Update(owner_.inner_.Synchronize()); }

   private:
    TracedBackend& owner_;
    const Timeline::Span span_;
  };

  std::string Describe() const override;
  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes) override;
  absl::StatusOr<std::unique_ptr<Matrix>> Load(
      const MatrixSource& source) override;
  absl::StatusOr<std::shared_ptr<const InputTransform>> LoadTransform(
      const TransformSource& source) override;
  absl::StatusOr<std::unique_ptr<MatrixSet>> MakeSet(
      std::span<const Matrix* const> matrices, int64_t choices) override;
  absl::Status Synchronize() override;
  void Upload(const void* host, View to) override;
  void Download(View from, void* host) override;
  void Zero(View dense) override;
  void Copy(View from, View to) override;
  void Embed(const Matrix& table, Range held, View tokens, View last_tokens,
             View out) override;
  void GatherRows(View x, View indices, View out) override;
  void RmsNorm(View x, View weight, float epsilon, View out) override;
  void MatMul(View x, const Matrix& weights, View bias, View out) override;
  void PartialMatMul(View x, const Matrix& weights, int64_t atom,
                     View out) override;
  void GroupedMatMul(const GroupedMatMulArgs& args) override;
  void AddToResidual(View sum, View bias, View residual, View overflows,
                     const NextNorm& next) override;
  void SiluGate(View gate_up, View out) override;
  void Gate(Activation activation, View gate, View x) override;
  void Route(const model::RouterSpec& router, View logits, View bias,
             View experts, View weights) override;
  void RopeAngles(View positions, View frequencies, float magnitude,
                  View out) override;
  void RopeAndCache(const RopeAndCacheArgs& args) override;
  void Attention(const AttentionArgs& args) override;

  LatentOps& latent() override { return *this; }
  RecurrentOps& recurrent() override { return *this; }
  SamplingOps& sampling() override { return *this; }

 private:
  void LayerNorm(View x, View weight, View bias, float epsilon,
                 View out) override;
  void Rotate(View x, int64_t dim, View angles, bool interleaved) override;
  void Store(View x, View slots, CacheView cache) override;
  void Select(const SelectArgs& args) override;
  void Attend(const LatentAttentionArgs& args) override;
  void Convolve(const ConvolveArgs& args) override;
  void DeltaRule(const DeltaRuleArgs& args) override;
  void Adjust(View logits, View adjustments, View biases, View seen) override;
  void FindLists(const LogitShard& logits, View queries, View drawn,
                 View lists) override;
  void MergeLists(View gathered, View lists) override;
  void TallyUp(const LogitShard& logits, View queries, View lists,
               View tallies) override;
  void StartFilters(View lists, View filters) override;
  void FillHistograms(const LogitShard& logits, View filters, Weight weight,
                      int digit, View histograms) override;
  void ChooseDigits(View gathered, Weight weight, int digit,
                    View filters) override;
  void FindCandidates(const LogitShard& logits, View draws, View filters,
                      View candidates) override;
  void PickTokens(View gathered, View draws, View drawn, View last_tokens,
                  Range held, View seen) override;

  // With the shape of one operand.
  Operation Kernel(const char* name, View view);
  Operation Product(const char* name, View x, View out);
  Operation Transfer(const char* name, View view);

  Backend& inner_;
  Timeline& timeline_;
  absl::Status failure_;
};

}  // namespace anyshard::profile

#endif  // ANYSHARD_WORKER_PROFILE_TRACED_BACKEND_H_
