// Gated DeltaNet: attention whose memory is a state of fixed size.

#include "worker/model/branch.h"

namespace anyshard::runner {
namespace {

class DeltaNet final : public Branch {
 public:
  DeltaNet(const RankContext& rank, const loader::LoadedBlock& block)
      : Branch(rank, block),
        spec_(std::get<model::DeltaNet>(block.spec->parameters)),
        heads_(HeadsOf(spec_.key_dim)) {}

  absl::Status Run(const Pass& pass) const override {
    const View out = pass.Scratch(model::Scratch::kMixed);
    if (!block_.owned.empty()) Mix(pass, out);
    return ProjectOut(pass, block_, out);
  }

 private:
  void Mix(const Pass& pass, View out) const {
    const int64_t heads = block_.owned.size();
    ColumnCursor projected(ProjectIn(pass, block_));
    const View qkv =
        projected.Take(2 * heads_.kv().size() * spec_.key_dim + out.columns);
    const View gate = projected.Take(out.columns);
    const View a = projected.Take(heads);
    const View b = projected.Take(heads);

    ColumnCursor state(block_.state);
    const View memory = state.Take(out.columns * spec_.key_dim);
    backend_.Run(
        ops::Convolve{.x = qkv,
                      .weights = block_.vector(model::Role::kConvolution),
                      .chunks = pass.batch.chunks,
                      .state = state.Take((spec_.taps - 1) * qkv.columns)});
    backend_.Run(
        ops::DeltaRule{.heads = heads_,
                       .value_dim = spec_.value_dim,
                       .qkv = qkv,
                       .a = a,
                       .b = b,
                       .decay_log = block_.vector(model::Role::kDecayLog),
                       .decay_bias = block_.vector(model::Role::kDecayBias),
                       .chunks = pass.batch.chunks,
                       .state = memory,
                       .out = out});
    const View by_head = Reshape(out, out.rows * heads, spec_.value_dim);
    backend_.Run(ops::RmsNorm{by_head, block_.vector(model::Role::kValueNorm),
                              spec_.norm.epsilon, by_head});
    backend_.Run(ops::Gate{Activation::kSilu, gate, out});
  }

  const model::DeltaNet& spec_;
  const Heads heads_;
};

}  // namespace

std::unique_ptr<Branch> MakeDeltaNet(const RankContext& rank,
                                     const loader::LoadedBlock& block) {
  return std::make_unique<DeltaNet>(rank, block);
}

}  // namespace anyshard::runner
