// A gated MLP.

#include "worker/model/branch.h"

namespace anyshard::runner {
namespace {

class Mlp final : public Branch {
 public:
  Mlp(const RankContext& rank, const loader::LoadedBlock& block)
      : Branch(rank, block),
        gate_up_(Reserve(2 * block.owned.size())),
        gated_(Reserve(block.owned.size())) {}

  absl::Status Run(const Pass& pass) const override {
    Project(pass, block_, model::Role::kInput, pass.input, gate_up_.In(pass));
    backend_.SiluGate(gate_up_.In(pass), gated_.In(pass));
    return ProjectOut(pass, block_, gated_.In(pass));
  }

 private:
  const Room gate_up_;
  const Room gated_;
};

}  // namespace

std::unique_ptr<Branch> MakeMlp(const RankContext& rank,
                                const loader::LoadedBlock& block) {
  return std::make_unique<Mlp>(rank, block);
}

}  // namespace anyshard::runner
