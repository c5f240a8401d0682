// An MLP.

#include "worker/model/branch.h"

namespace anyshard::runner {
namespace {

class Mlp final : public Branch {
 public:
  Mlp(const RankContext& rank, const loader::LoadedBlock& block)
      : Branch(rank, block),
        spec_(std::get<model::Mlp>(block.spec->parameters)) {}

  absl::Status Run(const Pass& pass) const override {
    const View gated = pass.Scratch(model::Scratch::kMixed);
    Activate(spec_.gated, spec_.glu, ProjectIn(pass, block_), gated);
    return ProjectOut(pass, block_, gated);
  }

 private:
  const model::Mlp& spec_;
};

}  // namespace

std::unique_ptr<Branch> MakeMlp(const RankContext& rank, Blocks blocks) {
  return std::make_unique<Mlp>(rank, blocks.front());
}

}  // namespace anyshard::runner
