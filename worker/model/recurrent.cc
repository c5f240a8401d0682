// Gated DeltaNet, Kimi's delta attention and Mamba-2: a convolution, and then
// heads whose memory is a state of fixed size.

#include "common/model/slicing.h"
#include "worker/model/branch.h"

namespace anyshard::runner {
namespace {

class Recurrent : public Branch {
 public:
  absl::Status Run(const Pass& pass) const override {
    const View out = pass.Scratch(model::Scratch::kMixed);
    if (!block_.owned.empty())
      Mix(pass, ColumnCursor(ProjectIn(pass, block_)), out);
    RETURN_IF_ERROR(Finish(pass, out));
    return ProjectOut(pass, block_, out);
  }

 protected:
  using Branch::Branch;

  // On a rank that has heads.
  virtual void Mix(const Pass& pass, ColumnCursor projected,
                   View out) const = 0;
  // On every rank.
  virtual absl::Status Finish(const Pass& /*pass*/, View /*out*/) const {
    return absl::OkStatus();
  }

  // Takes queries, keys and values from `projected`, and convolves them.
  // Returns the rule, but for what sets its decays and rates.
  ops::DeltaRule Convolve(const Pass& pass, int64_t key_dim,
                          ColumnCursor& projected, View out) const {
    const Heads heads = HeadsOf(key_dim);
    const View qkv =
        projected.Take(2 * heads.kv().size() * key_dim + out.columns);
    const int64_t memory = out.columns * key_dim;
    RunWithState(
        pass, ops::Convolve{
                  .x = qkv,
                  .weights = block_.vector(model::Role::kConvolution),
                  .state = block_.state.Columns({memory, block_.state.columns}),
                  .bias = block_.vector(model::Role::kConvolutionBias)});
    return {.heads = heads,
            .value_dim = out.columns / block_.owned.size(),
            .qkv = qkv,
            .decay_log = block_.vector(model::Role::kDecayLog),
            .decay_bias = block_.vector(model::Role::kDecayBias),
            .state = block_.state.Columns({0, memory}),
            .out = out,
            .skip = block_.vector(model::Role::kSkip)};
  }
};

class DeltaNet final : public Recurrent {
 public:
  DeltaNet(const RankContext& rank, const loader::LoadedBlock& block)
      : Recurrent(rank, block),
        spec_(std::get<model::DeltaNet>(block.spec->parameters)) {}

 private:
  void Mix(const Pass& pass, ColumnCursor projected, View out) const override {
    ops::DeltaRule rule = Convolve(pass, spec_.key_dim, projected, out);
    const View gate = projected.Take(out.columns);
    rule.a = projected.Take(block_.owned.size());
    rule.b = projected.Take(block_.owned.size());
    RunWithState(pass, rule);
    Normalize(out, block_.vector(model::Role::kValueNorm), spec_.norm.epsilon,
              spec_.value_dim);
    backend_.Run(
        ops::Gate{spec_.sigmoid_gate ? Activation::kSigmoid : Activation::kSilu,
                  gate, out});
  }

  const model::DeltaNet& spec_;
};

class KimiDelta final : public Recurrent {
 public:
  KimiDelta(const RankContext& rank, const loader::LoadedBlock& block)
      : Recurrent(rank, block),
        spec_(std::get<model::KimiDelta>(block.spec->parameters)) {}

 private:
  void Mix(const Pass& pass, ColumnCursor projected, View out) const override {
    ops::DeltaRule rule = Convolve(pass, spec_.dim, projected, out);
    rule.b = projected.Take(block_.owned.size());
    rule.decays = pass.Scratch(model::Scratch::kDecays);
    Project(pass, block_, model::Role::kDecayUp, projected.Take(spec_.dim),
            rule.decays);
    backend_.Run(ops::Decay{rule.decays, rule.decay_log, rule.decay_bias,
                            spec_.decay_floor});
    RunWithState(pass, rule);
    Normalize(out, block_.vector(model::Role::kValueNorm), spec_.norm.epsilon,
              spec_.dim);
    // Gates of low rank take the place of the decays.
    const View gates =
        spec_.full_gate ? projected.Take(out.columns) : rule.decays;
    if (!spec_.full_gate)
      Project(pass, block_, model::Role::kGateUp, projected.Take(spec_.dim),
              gates);
    backend_.Run(ops::Gate{Activation::kSigmoid, gates, out});
  }

  const model::KimiDelta& spec_;
};

class Mamba final : public Recurrent {
 public:
  Mamba(const RankContext& rank, const loader::LoadedBlock& block)
      : Recurrent(rank, block),
        spec_(std::get<model::Mamba>(block.spec->parameters)) {}

 private:
  void Mix(const Pass& pass, ColumnCursor projected, View out) const override {
    ops::DeltaRule rule = Convolve(pass, spec_.state_dim, projected, out);
    const View gate = projected.Take(out.columns);
    rule.a = projected.Take(block_.owned.size());
    RunWithState(pass, rule);
    backend_.Run(ops::Gate{Activation::kSilu, gate, out});
  }

  // The norm of each group, from the sum of squares of each of its heads.
  absl::Status Finish(const Pass& pass, View out) const override {
    const model::BlockSpec& block = *block_.spec;
    const Range owned = block_.owned;
    const View squares = pass.Scratch(model::Scratch::kSquares);
    backend_.Zero(squares);
    if (!owned.empty())
      backend_.Run(ops::SumSquares{out, squares.Columns(owned)});
    if (!block_.keeps_groups) RETURN_IF_ERROR(Reduce(squares));
    const Range groups = model::GroupsTouched(block, owned);
    for (int64_t group = groups.begin; group < groups.end; ++group) {
      const Range columns = model::UnitsInGroup(block, group, owned)
                                .Shifted(-owned.begin)
                                .Scaled(spec_.dim);
      backend_.Run(ops::PartialRmsNorm{
          out.Columns(columns),
          squares.Columns(Range{group, group + 1}.Scaled(block.group)),
          block.group * spec_.dim,
          block_.vector(model::Role::kValueNorm).Columns(columns),
          spec_.norm.epsilon});
    }
    return absl::OkStatus();
  }

  const model::Mamba& spec_;
};

}  // namespace

std::unique_ptr<Branch> MakeRecurrent(const RankContext& rank, Blocks blocks) {
  const loader::LoadedBlock& block = blocks.front();
  if (block.spec->kind == model::BlockKind::kMamba)
    return std::make_unique<Mamba>(rank, block);
  if (std::holds_alternative<model::KimiDelta>(block.spec->parameters))
    return std::make_unique<KimiDelta>(rank, block);
  return std::make_unique<DeltaNet>(rank, block);
}

}  // namespace anyshard::runner
