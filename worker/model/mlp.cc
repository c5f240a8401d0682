// A gated MLP.

#include "worker/model/branch.h"

namespace anyshard::runner {
namespace {

class Mlp final : public Branch {
 public:
  Mlp(const RankContext& rank, const loader::LoadedBlock& block)
      : Branch(rank, block),
        glu_(std::get<model::Mlp>(block.spec->parameters).glu) {}

  absl::Status Run(const Pass& pass) const override {
    const View gated = pass.Scratch(model::Scratch::kMixed);
    backend_.Run(ops::Glu{ProjectIn(pass, block_), gated, glu_});
    return ProjectOut(pass, block_, gated);
  }

 private:
  const model::GluSpec glu_;
};

}  // namespace

std::unique_ptr<Branch> MakeMlp(const RankContext& rank,
                                const loader::LoadedBlock& block) {
  return std::make_unique<Mlp>(rank, block);
}

}  // namespace anyshard::runner
