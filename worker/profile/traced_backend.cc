#include "worker/profile/traced_backend.h"

#include <utility>

namespace anyshard::profile {

using Kind = Timeline::Kind;

TracedBackend::Operation TracedBackend::Kernel(const char* name, View view) {
  return Operation(*this, Kind::kKernel, name,
                   {{{"rows", view.rows}, {"columns", view.columns}}});
}

TracedBackend::Operation TracedBackend::Product(const char* name, View x,
                                                View out) {
  return Operation(
      *this, Kind::kKernel, name,
      {{{"tokens", x.rows}, {"inputs", x.columns}, {"outputs", out.columns}}});
}

TracedBackend::Operation TracedBackend::Transfer(const char* name, View view) {
  return Operation(*this, Kind::kTransfer, name, {{{"bytes", view.bytes()}}});
}

std::string TracedBackend::Describe() const { return inner_.Describe(); }

absl::StatusOr<std::unique_ptr<Buffer>> TracedBackend::Allocate(int64_t bytes) {
  const Timeline::Span span(&timeline_, Kind::kSetup, "Allocate",
                            {{{"bytes", bytes}}});
  return inner_.Allocate(bytes);
}

absl::StatusOr<std::unique_ptr<Matrix>> TracedBackend::Load(
    const MatrixSource& source) {
  const Timeline::Span span(
      &timeline_, Kind::kSetup, "Load",
      {{{"rows", source.rows}, {"columns", source.columns}}});
  return inner_.Load(source);
}

absl::StatusOr<std::shared_ptr<const InputTransform>>
TracedBackend::LoadTransform(const TransformSource& source) {
  return inner_.LoadTransform(source);
}

absl::StatusOr<std::unique_ptr<MatrixSet>> TracedBackend::MakeSet(
    std::span<const Matrix* const> matrices, int64_t choices) {
  return inner_.MakeSet(matrices, choices);
}

absl::Status TracedBackend::Synchronize() {
  failure_.Update(inner_.Synchronize());
  return std::exchange(failure_, absl::OkStatus());
}

void TracedBackend::Upload(const void* host, View to) {
  const Operation span = Transfer("Upload", to);
  inner_.Upload(host, to);
}

void TracedBackend::Download(View from, void* host) {
  const Operation span = Transfer("Download", from);
  inner_.Download(from, host);
}

void TracedBackend::Zero(View dense) {
  const Operation span = Kernel("Zero", dense);
  inner_.Zero(dense);
}

void TracedBackend::Copy(View from, View to) {
  const Operation span = Kernel("Copy", to);
  inner_.Copy(from, to);
}

void TracedBackend::Embed(const Matrix& table, Range held, View tokens,
                          View last_tokens, View out) {
  const Operation span = Kernel("Embed", out);
  inner_.Embed(table, held, tokens, last_tokens, out);
}

void TracedBackend::GatherRows(View x, View indices, View out) {
  const Operation span = Kernel("GatherRows", out);
  inner_.GatherRows(x, indices, out);
}

void TracedBackend::RmsNorm(View x, View weight, float epsilon, View out) {
  const Operation span = Kernel("RmsNorm", x);
  inner_.RmsNorm(x, weight, epsilon, out);
}

void TracedBackend::MatMul(View x, const Matrix& weights, View bias, View out) {
  const Operation span = Product("MatMul", x, out);
  inner_.MatMul(x, weights, bias, out);
}

void TracedBackend::PartialMatMul(View x, const Matrix& weights, int64_t atom,
                                  View out) {
  const Operation span = Product("PartialMatMul", x, out);
  inner_.PartialMatMul(x, weights, atom, out);
}

void TracedBackend::GroupedMatMul(const GroupedMatMulArgs& args) {
  const Operation span = Product("GroupedMatMul", args.x, args.out);
  inner_.GroupedMatMul(args);
}

void TracedBackend::AddToResidual(View sum, View bias, View residual,
                                  View overflows, const NextNorm& next) {
  const Operation span = Kernel("AddToResidual", sum);
  inner_.AddToResidual(sum, bias, residual, overflows, next);
}

void TracedBackend::SiluGate(View gate_up, View out) {
  const Operation span = Kernel("SiluGate", out);
  inner_.SiluGate(gate_up, out);
}

void TracedBackend::Gate(Activation activation, View gate, View x) {
  const Operation span = Kernel("Gate", x);
  inner_.Gate(activation, gate, x);
}

void TracedBackend::Route(const model::RouterSpec& router, View logits,
                          View bias, View experts, View weights) {
  const Operation span = Kernel("Route", logits);
  inner_.Route(router, logits, bias, experts, weights);
}

void TracedBackend::RopeAngles(View positions, View frequencies,
                               float magnitude, View out) {
  const Operation span = Kernel("RopeAngles", out);
  inner_.RopeAngles(positions, frequencies, magnitude, out);
}

void TracedBackend::RopeAndCache(const RopeAndCacheArgs& args) {
  const Operation span = Kernel("RopeAndCache", args.qkv);
  inner_.RopeAndCache(args);
}

void TracedBackend::Attention(const AttentionArgs& args) {
  const Operation span = Kernel("Attention", args.queries);
  inner_.Attention(args);
}

void TracedBackend::LayerNorm(View x, View weight, View bias, float epsilon,
                              View out) {
  const Operation span = Kernel("LayerNorm", x);
  inner_.latent().LayerNorm(x, weight, bias, epsilon, out);
}

void TracedBackend::Rotate(View x, int64_t dim, View angles, bool interleaved) {
  const Operation span = Kernel("Rotate", x);
  inner_.latent().Rotate(x, dim, angles, interleaved);
}

void TracedBackend::Store(View x, View slots, CacheView cache) {
  const Operation span = Kernel("Store", x);
  inner_.latent().Store(x, slots, cache);
}

void TracedBackend::Select(const SelectArgs& args) {
  const Operation span = Kernel("Select", args.queries);
  inner_.latent().Select(args);
}

void TracedBackend::Attend(const LatentAttentionArgs& args) {
  const Operation span = Kernel("Attend", args.queries);
  inner_.latent().Attend(args);
}

void TracedBackend::Convolve(const ConvolveArgs& args) {
  const Operation span = Kernel("Convolve", args.x);
  inner_.recurrent().Convolve(args);
}

void TracedBackend::DeltaRule(const DeltaRuleArgs& args) {
  const Operation span = Kernel("DeltaRule", args.qkv);
  inner_.recurrent().DeltaRule(args);
}

void TracedBackend::Adjust(View logits, View adjustments, View biases,
                           View seen) {
  const Operation span = Kernel("Adjust", logits);
  inner_.sampling().Adjust(logits, adjustments, biases, seen);
}

void TracedBackend::FindLists(const LogitShard& logits, View queries,
                              View drawn, View lists) {
  const Operation span = Kernel("FindLists", logits.values);
  inner_.sampling().FindLists(logits, queries, drawn, lists);
}

void TracedBackend::MergeLists(View gathered, View lists) {
  const Operation span = Kernel("MergeLists", gathered);
  inner_.sampling().MergeLists(gathered, lists);
}

void TracedBackend::TallyUp(const LogitShard& logits, View queries, View lists,
                            View tallies) {
  const Operation span = Kernel("TallyUp", logits.values);
  inner_.sampling().TallyUp(logits, queries, lists, tallies);
}

void TracedBackend::StartFilters(View lists, View filters) {
  const Operation span = Kernel("StartFilters", lists);
  inner_.sampling().StartFilters(lists, filters);
}

void TracedBackend::FillHistograms(const LogitShard& logits, View filters,
                                   Weight weight, int digit, View histograms) {
  const Operation span = Kernel("FillHistograms", logits.values);
  inner_.sampling().FillHistograms(logits, filters, weight, digit, histograms);
}

void TracedBackend::ChooseDigits(View gathered, Weight weight, int digit,
                                 View filters) {
  const Operation span = Kernel("ChooseDigits", gathered);
  inner_.sampling().ChooseDigits(gathered, weight, digit, filters);
}

void TracedBackend::FindCandidates(const LogitShard& logits, View draws,
                                   View filters, View candidates) {
  const Operation span = Kernel("FindCandidates", logits.values);
  inner_.sampling().FindCandidates(logits, draws, filters, candidates);
}

void TracedBackend::PickTokens(View gathered, View draws, View drawn,
                               View last_tokens, Range held, View seen) {
  const Operation span = Kernel("PickTokens", gathered);
  inner_.sampling().PickTokens(gathered, draws, drawn, last_tokens, held, seen);
}

}  // namespace anyshard::profile
