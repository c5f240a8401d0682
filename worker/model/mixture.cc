// A mixture of experts. Every rank routes every token, and runs its own
// channels of the chosen experts: some of each, or all of some.

#include <vector>

#include "common/model/slicing.h"
#include "worker/model/branch.h"

namespace anyshard::runner {
namespace {

class Mixture final : public Branch {
 public:
  Mixture(const RankContext& rank, std::span<const loader::LoadedBlock> blocks)
      : Branch(rank, blocks.front()),
        spec_(std::get<model::Experts>(block_.spec->parameters)),
        experts_(blocks.subspan(1, spec_.count)),
        shared_(spec_.shared_width > 0 ? &blocks[1 + spec_.count] : nullptr) {}

  absl::Status Prepare(Workspace& /*memory*/) override {
    ASSIGN_OR_RETURN(gates_, SetOf(model::Role::kInput));
    ASSIGN_OR_RETURN(ups_, SetOf(model::Role::kUp));
    ASSIGN_OR_RETURN(downs_, SetOf(model::Role::kOutput));
    return absl::OkStatus();
  }

  absl::Status Run(const Pass& pass) const override {
    if (shared_ != nullptr) {
      RETURN_IF_ERROR(RunShared(pass));
    } else {
      backend_.Zero(pass.sums);
    }
    const View logits = pass.Scratch(model::Scratch::kLogits);
    const View choices = pass.Scratch(model::Scratch::kChoices);
    const View weights = pass.Scratch(model::Scratch::kChoiceWeights);
    Project(pass, block_, model::Role::kInput, pass.input, logits);
    backend_.Run(ops::Route{spec_.router, logits,
                            block_.vector(model::Role::kRouterBias), choices,
                            weights});
    if (const lora::AdapterProducts* adapters = pass.batch.adapters)
      adapters->Choose(experts_.front(), choices);
    RunChosen(pass, choices, weights);
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<std::unique_ptr<MatrixSet>> SetOf(model::Role role) const {
    std::vector<const Matrix*> matrices;
    for (const loader::LoadedBlock& expert : experts_)
      matrices.push_back(expert.owned.empty() ? nullptr : &expert.matrix(role));
    return backend_.MakeSet(matrices, spec_.router.chosen);
  }

  absl::Status RunShared(const Pass& pass) const {
    const View gated = pass.Scratch(model::Scratch::kMixed);
    backend_.Run(ops::SiluGate{ProjectIn(pass, *shared_), gated});
    if (spec_.shared_gate != nullptr) {
      const View weight = pass.Scratch(model::Scratch::kSharedWeight);
      Project(pass, *shared_, model::Role::kOutputGate, pass.input, weight);
      backend_.Run(ops::Gate{Activation::kSigmoid, weight, gated});
    }
    return ProjectOut(pass, *shared_, gated);
  }

  // Each choice has room for the widest slice, of which the rest stays zero.
  void RunChosen(const Pass& pass, View choices, View weights) const {
    const View gate_up = pass.Scratch(model::Scratch::kChosenProjected);
    const View gated = pass.Scratch(model::Scratch::kChosenMixed);
    const int64_t width = gated.columns / choices.columns;
    if (width == 0) return;
    const lora::AdapterProducts* adapters = pass.batch.adapters;
    const auto project = [&](model::Role role, const MatrixSet& set, View out) {
      backend_.Run(ops::GroupedMatMul{.x = pass.input,
                                      .weights = &set,
                                      .choices = choices,
                                      .out = out,
                                      .out_step = 2 * width});
      if (adapters != nullptr)
        adapters->ProjectChosen(experts_.front(), role, pass.input, out,
                                2 * width);
    };
    backend_.Zero(gate_up);
    project(model::Role::kInput, *gates_, gate_up);
    project(model::Role::kUp, *ups_, gate_up.Columns({width, gate_up.columns}));
    const View by_choice = Reshape(gated, choices.size(), width);
    backend_.Run(
        ops::SiluGate{Reshape(gate_up, choices.size(), 2 * width), by_choice});
    // Weighing the inputs of the last product puts the weights before its
    // rounding.
    backend_.Run(ops::Gate{Activation::kNone,
                           Reshape(weights, choices.size(), 1), by_choice});
    backend_.Run(
        ops::GroupedMatMul{.x = gated,
                           .x_step = width,
                           .weights = downs_.get(),
                           .choices = choices,
                           .atom = model::AtomInputs(*experts_.front().spec),
                           .out = pass.sums});
    if (adapters != nullptr) adapters->ProjectOut(experts_.front(), gated);
  }

  const model::Experts& spec_;
  const std::span<const loader::LoadedBlock> experts_;
  const loader::LoadedBlock* const shared_;
  std::unique_ptr<MatrixSet> gates_;
  std::unique_ptr<MatrixSet> ups_;
  std::unique_ptr<MatrixSet> downs_;
};

}  // namespace

std::unique_ptr<Branch> MakeMixture(
    const RankContext& rank, std::span<const loader::LoadedBlock> blocks) {
  return std::make_unique<Mixture>(rank, blocks);
}

}  // namespace anyshard::runner
