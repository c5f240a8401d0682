// A mixture of experts. Every rank routes every token, and runs its own
// channels of the chosen experts: some of each, or all of some.

#include <algorithm>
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

  absl::Status Prepare(Workspace& memory) override {
    ASSIGN_OR_RETURN(gates_, SetOf(model::Role::kInput));
    if (!interleaved()) {
      ASSIGN_OR_RETURN(ups_, SetOf(model::Role::kUp));
    }
    ASSIGN_OR_RETURN(downs_, SetOf(model::Role::kOutput));
    if (spec_.bias) RETURN_IF_ERROR(CollectBiases(memory));
    return absl::OkStatus();
  }

  absl::Status Run(const Pass& pass) const override {
    if (shared_ != nullptr) {
      RETURN_IF_ERROR(RunShared(pass));
    } else {
      backend_.Zero(pass.sums);
    }
    const View choices = pass.Scratch(model::Scratch::kChoices);
    const View weights = pass.Scratch(model::Scratch::kChoiceWeights);
    Route(pass, choices, weights);
    if (const View biases = block_.vector(model::Role::kExpertBiases)) {
      backend_.Run(ops::MixRows{biases, choices, weights,
                                pass.Scratch(model::Scratch::kTokenBias)});
    }
    if (const lora::AdapterProducts* adapters = pass.batch.adapters)
      adapters->Choose(experts_.front(), choices);
    RunChosen(pass, choices, weights);
    return absl::OkStatus();
  }

 private:
  bool interleaved() const {
    return spec_.stacking == model::Stacking::kInterleaved;
  }

  // Puts the biases of this rank's gates and ups in one table.
  absl::Status CollectBiases(Workspace& memory) {
    int64_t widest = 0;
    for (const loader::LoadedBlock& expert : experts_)
      widest = std::max(widest, expert.owned.size());
    ASSIGN_OR_RETURN(biases_,
                     memory.Make(DType::kF32, spec_.count, 2 * widest));
    for (int64_t i = 0; i < spec_.count; ++i) {
      const View own = experts_[i].vector(model::Role::kInputBias);
      if (own.size() > 0)
        backend_.Copy(own, biases_.Rows({i, i + 1}).Columns({0, own.columns}));
    }
    return absl::OkStatus();
  }

  void Route(const Pass& pass, View choices, View weights) const {
    View input = pass.input;
    if (const View norm = block_.vector(model::Role::kRouterNorm)) {
      input = pass.Scratch(model::Scratch::kRouterInput);
      backend_.Run(
          ops::RmsNorm{pass.batch.residual, norm, spec_.norm.epsilon, input});
    }
    const View logits = pass.Scratch(model::Scratch::kLogits);
    Project(pass, block_, model::Role::kInput, input, logits);
    if (spec_.logit_scale != 1)
      backend_.Run(ops::Scale{logits, spec_.logit_scale});
    backend_.Run(ops::Route{spec_.router, logits,
                            block_.vector(model::Role::kRouterBias), choices,
                            weights});
    if (const View all = block_.vector(model::Role::kExpertScales)) {
      const View scales = pass.Scratch(model::Scratch::kChoiceScales);
      backend_.Run(ops::GatherRows{Reshape(all, spec_.count, 1),
                                   Reshape(choices, choices.size(), 1),
                                   Reshape(scales, choices.size(), 1)});
      backend_.Run(ops::Gate{Activation::kNone, scales, weights});
    }
  }

  absl::StatusOr<std::unique_ptr<MatrixSet>> SetOf(model::Role role) const {
    std::vector<const Matrix*> matrices;
    for (const loader::LoadedBlock& expert : experts_)
      matrices.push_back(expert.owned.empty() ? nullptr : &expert.matrix(role));
    return backend_.MakeSet(matrices, spec_.router.chosen);
  }

  absl::Status RunShared(const Pass& pass) const {
    const View gated = pass.Scratch(model::Scratch::kMixed);
    backend_.Run(ops::Glu{ProjectIn(pass, *shared_), gated, spec_.shared_glu});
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
    const View by_choice = Reshape(gate_up, choices.size(), 2 * width);
    if (spec_.bias) {
      backend_.Run(ops::GatherRows{biases_, Reshape(choices, choices.size(), 1),
                                   by_choice});
    } else {
      backend_.Zero(gate_up);
    }
    project(model::Role::kInput, *gates_, gate_up);
    if (!interleaved())
      project(model::Role::kUp, *ups_,
              gate_up.Columns({width, gate_up.columns}));
    backend_.Run(ops::Glu{by_choice, Reshape(gated, choices.size(), width),
                          spec_.glu, interleaved()});
    // Weighing the inputs of the last product puts the weights before its
    // rounding.
    backend_.Run(ops::Gate{Activation::kNone,
                           Reshape(weights, choices.size(), 1),
                           Reshape(gated, choices.size(), width)});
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
  View biases_;
};

}  // namespace

std::unique_ptr<Branch> MakeMixture(
    const RankContext& rank, std::span<const loader::LoadedBlock> blocks) {
  return std::make_unique<Mixture>(rank, blocks);
}

}  // namespace anyshard::runner
