// The weights of the blocks that work on all streams of the residual.

#include <utility>

#include "common/model/builder.h"
#include "common/model/weight_specs.h"

namespace anyshard::model {

void ModelBuilder::Add(int layer, const HyperConnection& connection) {
  BlockSpec block{
      .kind = BlockKind::kConnection, .parameters = connection, .layer = layer};
  if (connection.module != nullptr) {
    const bool last = connection.last;
    const std::string at = (last ? prefix : At(layer)) + connection.module;
    const Dim weights =
        Whole(last ? spec.streams.count : spec.streams.weights());
    AddMatrix(block, Role::kStreamLogits, {{at, weights}},
              Whole(spec.residual_width()), "fn")
        .stays_float = true;
    AddVector(block, Role::kStreamScales, {{at, Whole(last ? 1 : 3)}}, "scale");
    AddVector(block, Role::kStreamBases, {{at, weights}}, "base");
  }
  spec.blocks.push_back(std::move(block));
}

void ModelBuilder::Add(int layer, const GatedConnection& connection) {
  BlockSpec block{
      .kind = BlockKind::kConnection, .parameters = connection, .layer = layer};
  const std::string at =
      (connection.last ? prefix : At(layer)) + connection.module;
  const Dim streams = Whole(spec.residual_width());
  const Dim rank = Whole(connection.rank);
  Segments inputs = {{at + "input_mix_weight_down", rank}};
  if (!connection.last)
    inputs.push_back({at + "block_inject_weight", Whole(spec.streams.count)});
  AddNorm(block, Role::kInputNorm, connection.norm, at + "hc_norm", streams);
  AddMatrix(block, Role::kInput, inputs, streams).stays_float = true;
  AddMatrix(block, Role::kGateUp, {{at + "input_mix_weight_up", streams}}, rank)
      .stays_float = true;
  spec.blocks.push_back(std::move(block));
}

void ModelBuilder::Add(int layer, const DepthAttention& connection) {
  BlockSpec block{
      .kind = BlockKind::kConnection, .parameters = connection, .layer = layer};
  const std::string at =
      (connection.last ? prefix : At(layer)) + connection.module;
  const Dim hidden = Whole(spec.hidden);
  AddNorm(block, Role::kInputNorm, connection.norm, at + "norm", hidden);
  AddVector(block, Role::kStreamQuery, {{at + "proj", Whole(1)}}).columns =
      hidden;
  spec.blocks.push_back(std::move(block));
}

// The table is cut by rows, and the projection of what was found by heads.
void ModelBuilder::Add(int layer, const Ngrams& ngrams) {
  const NgramTable& table = ngrams.table;
  const int64_t width = spec.residual_width();
  BlockSpec block{
      .kind = BlockKind::kNgrams,
      .parameters = ngrams,
      .layer = layer,
      .owned = {"n-gram heads", table.hash.heads()},
      .shared = {"n-gram hashes", 1},
      .shared_by_all = true,
      .shared_state = table.hash.history() +
                      (ngrams.taps > 0 ? (ngrams.reach() - 1) * width : 0)};
  const std::string at = At(layer);
  const Dim streams = Whole(width);
  const Dim hidden = Whole(spec.hidden);
  AddMatrix(
      block, Role::kInnerOutput,
      ngrams.values != nullptr
          ? Segments{{at + ngrams.keys, streams}, {at + ngrams.values, hidden}}
          : Stacked(at + ngrams.keys, {streams, hidden}),
      Owned(block, table.width));
  for (const auto& [role, tensor] :
       {std::pair(Role::kQueryNorm, ngrams.stream_norm),
        {Role::kKeyNorm, ngrams.key_norm}}) {
    const Dim rows =
        ngrams.norms_are_tables ? Whole(spec.streams.count) : streams;
    WeightSpec& norm = AddVector(block, role, {{at + tensor, rows}}, "");
    norm.offset = ngrams.norm.offset;
    if (ngrams.norms_are_tables) norm.columns = hidden;
  }
  if (ngrams.taps > 0) {
    AddNorm(block, Role::kValueNorm, ngrams.norm, at + "ple.norm_conv",
            streams);
    AddConvolution(block, Stacked(at + "ple.conv1d", {streams}), ngrams.taps);
  }
  spec.blocks.push_back(std::move(block));

  int64_t rows = 0;
  for (const NgramTable::Part& part : table.parts) rows += part.rows;
  spec.blocks.push_back({.kind = BlockKind::kNgramTable,
                         .parameters = table,
                         .layer = layer,
                         .owned = {"n-gram rows", rows},
                         .use = 0});
}

}  // namespace anyshard::model
