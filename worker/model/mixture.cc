// A mixture of experts. Every rank routes every token, and runs its own
// channels of the chosen experts: some of each, or all of some.

#include <algorithm>
#include <vector>

#include "common/model/slicing.h"
#include "worker/model/branch.h"

namespace anyshard::runner {
namespace {

int64_t Widest(std::span<const loader::LoadedBlock> experts) {
  int64_t widest = 0;
  for (const loader::LoadedBlock& expert : experts)
    widest = std::max(widest, expert.owned.size());
  return widest;
}

class Mixture final : public Branch {
 public:
  Mixture(const RankContext& rank, std::span<const loader::LoadedBlock> blocks)
      : Branch(rank, blocks.front()),
        shared_(blocks.back().spec->kind == model::BlockKind::kSharedExpert
                    ? &blocks.back()
                    : nullptr),
        experts_(blocks.subspan(1, block_.linear(model::Role::kInput).rows)),
        chosen_(rank.model.router.chosen),
        width_(Widest(experts_)),
        logits_(Reserve(std::ssize(experts_))),
        choices_(Reserve(chosen_, DType::kI32)),
        weights_(Reserve(chosen_)),
        gate_up_(Reserve(chosen_ * 2 * width_)),
        gated_(Reserve(chosen_ * width_)),
        shared_gate_up_(Reserve(2 * shared_width())),
        shared_gated_(Reserve(shared_width())),
        shared_weight_(Reserve(1)) {}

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
    Project(pass, block_, model::Role::kInput, pass.input, logits_.In(pass));
    backend_.Route(rank_.model.router, logits_.In(pass),
                   block_.vector(model::Role::kRouterBias), choices_.In(pass),
                   weights_.In(pass));
    if (const lora::AdapterProducts* adapters = pass.batch.adapters)
      adapters->Choose(experts_.front(), choices_.In(pass));
    if (width_ > 0) RunChosen(pass);
    return absl::OkStatus();
  }

 private:
  int64_t shared_width() const {
    return shared_ != nullptr ? shared_->owned.size() : 0;
  }

  absl::StatusOr<std::unique_ptr<MatrixSet>> SetOf(model::Role role) const {
    std::vector<const Matrix*> matrices;
    for (const loader::LoadedBlock& expert : experts_)
      matrices.push_back(expert.owned.empty() ? nullptr : &expert.matrix(role));
    return backend_.MakeSet(matrices, chosen_);
  }

  absl::Status RunShared(const Pass& pass) const {
    const View gated = shared_gated_.In(pass);
    Project(pass, *shared_, model::Role::kInput, pass.input,
            shared_gate_up_.In(pass));
    backend_.SiluGate(shared_gate_up_.In(pass), gated);
    if (shared_->linears.contains(model::Role::kOutputGate)) {
      Project(pass, *shared_, model::Role::kOutputGate, pass.input,
              shared_weight_.In(pass));
      backend_.Gate(Activation::kSigmoid, shared_weight_.In(pass), gated);
    }
    return ProjectOut(pass, *shared_, gated);
  }

  void ProjectChosen(const Pass& pass, model::Role role,
                     const MatrixSet& weights, View out) const {
    backend_.GroupedMatMul({.x = pass.input,
                            .weights = &weights,
                            .choices = choices_.In(pass),
                            .out = out,
                            .out_step = 2 * width_});
    if (const lora::AdapterProducts* adapters = pass.batch.adapters)
      adapters->ProjectChosen(experts_.front(), role, pass.input, out,
                              2 * width_);
  }

  // Each choice has room for the widest slice, of which the rest stays zero.
  void RunChosen(const Pass& pass) const {
    const View choices = choices_.In(pass);
    const View gate_up = gate_up_.In(pass);
    backend_.Zero(gate_up);
    ProjectChosen(pass, model::Role::kInput, *gates_, gate_up);
    ProjectChosen(pass, model::Role::kUp, *ups_,
                  gate_up.Columns({width_, gate_up.columns}));
    const View gated = Reshape(gated_.In(pass), choices.size(), width_);
    backend_.SiluGate(Reshape(gate_up, choices.size(), 2 * width_), gated);
    // Weighing the inputs of the last product puts the weights before its
    // rounding.
    backend_.Gate(Activation::kNone,
                  Reshape(weights_.In(pass), choices.size(), 1), gated);
    backend_.GroupedMatMul({.x = gated_.In(pass),
                            .x_step = width_,
                            .weights = downs_.get(),
                            .choices = choices,
                            .atom = model::AtomInputs(*experts_.front().spec),
                            .out = pass.sums});
    if (const lora::AdapterProducts* adapters = pass.batch.adapters)
      adapters->ProjectOut(experts_.front(), gated_.In(pass));
  }

  const loader::LoadedBlock* const shared_;
  const std::span<const loader::LoadedBlock> experts_;
  const int64_t chosen_;
  const int64_t width_;
  const Room logits_;
  const Room choices_;
  const Room weights_;
  const Room gate_up_;
  const Room gated_;
  const Room shared_gate_up_;
  const Room shared_gated_;
  const Room shared_weight_;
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
