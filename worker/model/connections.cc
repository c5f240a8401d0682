// The ways between a residual of several streams and a branch. Every rank runs
// all of a connection.

#include "worker/model/branch.h"

namespace anyshard::runner {
namespace {

View StreamsOf(const Pass& pass, Range streams) {
  return pass.batch.residual.Columns(streams.Scaled(pass.input.columns));
}

class HyperConnection final : public Connection {
 public:
  HyperConnection(const RankContext& rank, const loader::LoadedBlock& block)
      : Connection(rank, block),
        spec_(std::get<model::HyperConnection>(block.spec->parameters)) {}

  absl::Status Run(const Pass& pass) const override {
    const View streams = pass.batch.residual;
    const View reading = pass.Carried(pass.carried.reading, DType::kF32);
    if (spec_.first) {
      backend_.Copy(StreamsOf(pass, {0, 1}), pass.input);
    } else if (spec_.lags) {
      backend_.Run(ops::SumStreams{reading, streams, pass.input});
    }
    if (spec_.module == nullptr) return absl::OkStatus();

    const loader::Linear& logits = block_.linear(model::Role::kStreamLogits);
    const View weights =
        Reshape(pass.stream_weights, streams.rows, logits.rows);
    Multiply(backend_, logits, streams, {}, weights);
    backend_.Run(
        ops::ReadStreams{.spec = rank_.model.streams,
                         .streams = streams,
                         .norm_epsilon = spec_.norm.epsilon,
                         .scales = block_.vector(model::Role::kStreamScales),
                         .bases = block_.vector(model::Role::kStreamBases),
                         .weights = weights,
                         .out = spec_.lags ? View() : pass.input});
    if (spec_.lags)
      backend_.Copy(weights.Columns({0, reading.columns}), reading);
    return absl::OkStatus();
  }

  void Write(const Pass& pass, View result) const override {
    backend_.Run(ops::WriteStreams{rank_.model.streams.count,
                                   pass.stream_weights, result,
                                   pass.batch.residual});
  }

 private:
  const model::HyperConnection& spec_;
};

class GatedConnection final : public Connection {
 public:
  GatedConnection(const RankContext& rank, const loader::LoadedBlock& block)
      : Connection(rank, block),
        spec_(std::get<model::GatedConnection>(block.spec->parameters)) {}

  absl::Status Run(const Pass& pass) const override {
    const View normed = pass.Scratch(model::Scratch::kNormed);
    const View projected = pass.Scratch(model::Scratch::kProjected);
    const View gates = pass.Scratch(model::Scratch::kGates);
    backend_.Run(ops::RmsNorm{pass.batch.residual,
                              block_.vector(model::Role::kInputNorm),
                              spec_.norm.epsilon, normed, rank_.model.hidden});
    Project(pass, block_, model::Role::kInput, normed, projected);
    backend_.Run(ops::Scale{projected,
                            1 / static_cast<float>(rank_.model.streams.count)});
    const View narrow = projected.Columns({0, spec_.rank});
    backend_.Run(ops::Gate{Activation::kSigmoid, narrow, narrow});  // silu
    Project(pass, block_, model::Role::kGateUp, narrow, gates);
    backend_.Run(ops::Gate{Activation::kSigmoid, gates, normed});
    backend_.Run(ops::SumStreams{{}, normed, pass.input});
    if (!spec_.last)
      backend_.Copy(projected.Columns({spec_.rank, projected.columns}),
                    Logits(pass));
    return absl::OkStatus();
  }

  void Write(const Pass& pass, View result) const override {
    backend_.Run(ops::AddToStreams{Logits(pass), /*factor=*/2, result,
                                   pass.batch.residual});
  }

 private:
  View Logits(const Pass& pass) const {
    return pass.stream_weights.Columns({0, rank_.model.streams.count});
  }

  const model::GatedConnection& spec_;
};

class DepthAttention final : public Connection {
 public:
  DepthAttention(const RankContext& rank, const loader::LoadedBlock& block)
      : Connection(rank, block),
        spec_(std::get<model::DepthAttention>(block.spec->parameters)) {}

  absl::Status Run(const Pass& pass) const override {
    const int64_t in_use = 1 + spec_.kept;
    backend_.Run(ops::AttendToStreams{StreamsOf(pass, {0, in_use}),
                                      block_.vector(model::Role::kInputNorm),
                                      block_.vector(model::Role::kStreamQuery),
                                      spec_.norm.epsilon, pass.input});
    if (spec_.keeps)
      backend_.Copy(StreamsOf(pass, {0, 1}),
                    StreamsOf(pass, {in_use, in_use + 1}));
    return absl::OkStatus();
  }

  void Write(const Pass& pass, View result) const override {
    const View first = StreamsOf(pass, {0, 1});
    if (spec_.keeps) return backend_.Copy(result, first);
    backend_.Run(ops::AddToResidual{result, {}, first, pass.overflows, {}});
  }

 private:
  const model::DepthAttention& spec_;
};

}  // namespace

std::unique_ptr<Connection> MakeConnection(const RankContext& rank,
                                           Blocks blocks) {
  const loader::LoadedBlock& block = blocks.front();
  if (std::holds_alternative<model::HyperConnection>(block.spec->parameters))
    return std::make_unique<HyperConnection>(rank, block);
  if (std::holds_alternative<model::GatedConnection>(block.spec->parameters))
    return std::make_unique<GatedConnection>(rank, block);
  return std::make_unique<DepthAttention>(rank, block);
}

}  // namespace anyshard::runner
