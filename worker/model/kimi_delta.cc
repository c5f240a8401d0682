// Kimi's delta attention: DeltaNet with a decay for each key channel.

#include "worker/model/branch.h"

namespace anyshard::runner {
namespace {

class KimiDelta final : public Branch {
 public:
  KimiDelta(const RankContext& rank, const loader::LoadedBlock& block)
      : Branch(rank, block),
        spec_(std::get<model::KimiDelta>(block.spec->parameters)) {}

  absl::Status Run(const Pass& pass) const override {
    const View out = pass.Scratch(model::Scratch::kMixed);
    if (!block_.owned.empty()) Mix(pass, out);
    return ProjectOut(pass, block_, out);
  }

 private:
  void Mix(const Pass& pass, View out) const {
    const int64_t heads = block_.owned.size();
    ColumnCursor projected(ProjectIn(pass, block_));
    const View qkv = projected.Take(3 * out.columns);
    const View rates = projected.Take(heads);
    const View decays = pass.Scratch(model::Scratch::kDecays);
    Project(pass, block_, model::Role::kDecayUp, projected.Take(spec_.dim),
            decays);
    backend_.Run(ops::Decay{decays, block_.vector(model::Role::kDecayLog),
                            block_.vector(model::Role::kDecayBias),
                            spec_.decay_floor});

    ColumnCursor state(block_.state);
    const View memory = state.Take(out.columns * spec_.dim);
    backend_.Run(
        ops::Convolve{.x = qkv,
                      .weights = block_.vector(model::Role::kConvolution),
                      .chunks = pass.batch.chunks,
                      .state = state.Take((spec_.taps - 1) * qkv.columns)});
    backend_.Run(ops::DeltaRule{.heads = HeadsOf(spec_.dim),
                                .value_dim = spec_.dim,
                                .qkv = qkv,
                                .b = rates,
                                .chunks = pass.batch.chunks,
                                .state = memory,
                                .out = out,
                                .decays = decays});
    const View by_head = Reshape(out, out.rows * heads, spec_.dim);
    backend_.Run(ops::RmsNorm{by_head, block_.vector(model::Role::kValueNorm),
                              spec_.norm.epsilon, by_head});
    // The gates take the place of the decays.
    Project(pass, block_, model::Role::kGateUp, projected.Take(spec_.dim),
            decays);
    backend_.Run(ops::Gate{Activation::kSigmoid, decays, out});
  }

  const model::KimiDelta& spec_;
};

}  // namespace

std::unique_ptr<Branch> MakeKimiDelta(const RankContext& rank,
                                      const loader::LoadedBlock& block) {
  return std::make_unique<KimiDelta>(rank, block);
}

}  // namespace anyshard::runner
