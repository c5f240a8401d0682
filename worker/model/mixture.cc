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
  Mixture(const RankContext& rank, Blocks blocks)
      : Branch(rank, blocks.front()),
        spec_(std::get<model::Experts>(block_.spec->parameters)),
        experts_(blocks.subspan(1, spec_.count)),
        latent_(spec_.latent > 0 ? &blocks[1 + spec_.count] : nullptr),
        shared_(spec_.shared_width > 0
                    ? &blocks[(latent_ != nullptr ? 2 : 1) + spec_.count]
                    : nullptr) {}

  absl::Status Prepare(Workspace& memory) override {
    ASSIGN_OR_RETURN(gates_, SetOf(model::Role::kInput));
    if (spec_.gated && !interleaved()) {
      ASSIGN_OR_RETURN(ups_, SetOf(model::Role::kUp));
    }
    if (latent_ != nullptr) {
      const Matrix* matrix[] = {latent_->owned.empty()
                                    ? nullptr
                                    : &latent_->matrix(model::Role::kOutput)};
      ASSIGN_OR_RETURN(latent_output_, backend_.MakeSet(matrix, 1));
      ASSIGN_OR_RETURN(
          zeros_, memory.MakeRecords<int32_t>(rank_.plan.capacity.step_tokens));
    }
    ASSIGN_OR_RETURN(downs_, SetOf(model::Role::kOutput));
    if (spec_.bias) RETURN_IF_ERROR(CollectBiases(memory));
    return absl::OkStatus();
  }

  absl::Status Run(const Pass& pass) const override {
    if (latent_ != nullptr) return RunInLatent(pass);
    RETURN_IF_ERROR(RunShared(pass));
    RunRouted(pass, pass.input, pass.sums);
    return absl::OkStatus();
  }

 private:
  // Adds to `sums`.
  void RunRouted(const Pass& pass, View input, View sums) const {
    const View choices = pass.Scratch(model::Scratch::kChoices);
    const View weights = pass.Scratch(model::Scratch::kChoiceWeights);
    Route(pass, choices, weights);
    if (const View biases = block_.vector(model::Role::kExpertBiases)) {
      backend_.Run(ops::MixRows{biases, choices, weights,
                                pass.Scratch(model::Scratch::kTokenBias)});
    }
    if (const lora::AdapterProducts* adapters = pass.batch.adapters)
      adapters->Choose(experts_.front(), choices);
    RunChosen(pass, input, sums);
  }

  // The experts' sums need a reduction of their own. They end where the pass's
  // do, so that it takes the adapters' along.
  absl::Status RunInLatent(const Pass& pass) const {
    lora::AdapterProducts* adapters = pass.batch.adapters;
    const View input = pass.Scratch(model::Scratch::kLatentInput);
    Project(pass, block_, model::Role::kLatentInput, pass.input, input);
    const int64_t room = pass.sums.size();
    const View sums = Reshape(
        Reshape(pass.sums, 1, room).Columns({room - input.size(), room}),
        input.rows, input.columns);
    backend_.Zero(sums);
    RunRouted(pass, input, sums);
    RETURN_IF_ERROR(Reduce(View::Dense(
        sums.address, sums.dtype, 1,
        sums.size() + (adapters != nullptr ? adapters->partials() : 0))));
    const View total = RoundInner(pass, sums);
    if (adapters != nullptr) {
      adapters->Finish(total, pass.overflows);
      adapters->Begin(*latent_, pass.sums);
    }
    if (const View norm = latent_->vector(model::Role::kInputNorm))
      Normalize(total, norm, spec_.norm.epsilon);

    RETURN_IF_ERROR(RunShared(pass));
    const View own = total.Columns(latent_->owned);
    if (adapters != nullptr) adapters->ProjectOut(*latent_, own);
    backend_.Run(ops::GroupedMatMul{
        .x = model::GathersOutputInputs(*latent_->spec) ? total : own,
        .weights = latent_output_.get(),
        .choices = zeros_.Rows({0, total.rows}),
        .atom = model::AtomInputs(*latent_->spec),
        .out = pass.sums});
    return absl::OkStatus();
  }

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
                            weights, block_.vector(model::Role::kRouterTable),
                            pass.batch.tokens, pass.batch.last_tokens});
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

  // Overwrites the sums.
  absl::Status RunShared(const Pass& pass) const {
    if (shared_ == nullptr) {
      backend_.Zero(pass.sums);
      return absl::OkStatus();
    }
    const View gated = pass.Scratch(model::Scratch::kMixed);
    Activate(spec_.gated, spec_.shared_glu, ProjectIn(pass, *shared_), gated);
    if (spec_.shared_gate != nullptr) {
      const View weight = pass.Scratch(model::Scratch::kSharedWeight);
      Project(pass, *shared_, model::Role::kOutputGate, pass.input, weight);
      backend_.Run(ops::Gate{Activation::kSigmoid, weight, gated});
    }
    return ProjectOut(pass, *shared_, gated);
  }

  // Each choice has room for the widest slice, of which the rest stays zero.
  void RunChosen(const Pass& pass, View input, View sums) const {
    const View choices = pass.Scratch(model::Scratch::kChoices);
    const View weights = pass.Scratch(model::Scratch::kChoiceWeights);
    const View gate_up = pass.Scratch(model::Scratch::kChosenProjected);
    const View gated = pass.Scratch(model::Scratch::kChosenMixed);
    const int64_t width = gated.columns / choices.columns;
    if (width == 0) return;
    const View by_choice =
        Reshape(gate_up, choices.size(), gate_up.columns / choices.columns);
    const View activated = Reshape(gated, choices.size(), width);
    const lora::AdapterProducts* adapters = pass.batch.adapters;
    const auto project = [&](model::Role role, const MatrixSet& set, View out) {
      backend_.Run(ops::GroupedMatMul{.x = input,
                                      .weights = &set,
                                      .choices = choices,
                                      .out = out,
                                      .out_step = by_choice.columns});
      if (adapters != nullptr)
        adapters->ProjectChosen(experts_.front(), role, input, out,
                                by_choice.columns);
    };
    if (spec_.bias) {
      backend_.Run(ops::GatherRows{biases_, Reshape(choices, choices.size(), 1),
                                   by_choice});
    } else {
      backend_.Zero(gate_up);
    }
    project(model::Role::kInput, *gates_, gate_up);
    if (ups_ != nullptr)
      project(model::Role::kUp, *ups_,
              gate_up.Columns({width, gate_up.columns}));
    if (interleaved()) {
      backend_.Run(
          ops::Glu{by_choice, activated, spec_.glu, /*interleaved=*/true});
    } else {
      Activate(spec_.gated, spec_.glu, by_choice, activated);
    }
    // Weighing the inputs of the last product puts the weights before its
    // rounding.
    backend_.Run(ops::Gate{Activation::kNone,
                           Reshape(weights, choices.size(), 1), activated});
    backend_.Run(
        ops::GroupedMatMul{.x = gated,
                           .x_step = width,
                           .weights = downs_.get(),
                           .choices = choices,
                           .atom = model::AtomInputs(*experts_.front().spec),
                           .out = sums});
    if (adapters != nullptr) adapters->ProjectOut(experts_.front(), gated);
  }

  const model::Experts& spec_;
  const Blocks experts_;
  const loader::LoadedBlock* const latent_;
  const loader::LoadedBlock* const shared_;
  std::unique_ptr<MatrixSet> gates_;
  std::unique_ptr<MatrixSet> ups_;
  std::unique_ptr<MatrixSet> downs_;
  View biases_;
  // A set of one, since only a grouped product adds to the sums.
  std::unique_ptr<MatrixSet> latent_output_;
  View zeros_;
};

}  // namespace

std::unique_ptr<Branch> MakeMixture(const RankContext& rank, Blocks blocks) {
  return std::make_unique<Mixture>(rank, blocks);
}

}  // namespace anyshard::runner
