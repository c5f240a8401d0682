// The weights of MLPs, and of mixtures of them.

#include <utility>

#include "absl/strings/str_cat.h"
#include "common/model/builder.h"
#include "common/model/weight_specs.h"

namespace anyshard::model {
namespace {

constexpr int64_t kMlpAtom = 128;

void AddJunction(BlockSpec& block, const ModelBuilder& model, const Norm& norm,
                 const Junction& junction) {
  const std::string at = model.At(block.layer);
  const Dim hidden = Whole(model.spec.hidden);
  if (model.input_norms)
    AddNorm(block, Role::kInputNorm, norm, at + junction.input_norm, hidden);
  if (const char* module = junction.output_norm)
    AddNorm(block, Role::kOutputNorm, norm, at + module, hidden);
  block.waits_for_next = junction.waits_for_next;
  if (const char* module = junction.joint_norm)
    AddNorm(block, Role::kJointNorm, norm, at + module, hidden);
  if (const char* scale = junction.residual_scale)
    AddVector(block, Role::kResidualScale, {{at + scale, Whole(1)}}, "");
}

// Here and below, `at` starts the names of the tensors.
void AddMlpWeights(BlockSpec& block, const std::string& at, const Mlp& mlp,
                   Dim hidden) {
  block.min_atom = kMlpAtom;
  const Dim width = Owned(block);
  Segments gate_up = {{at + "up_proj", width}};
  if (mlp.gated) gate_up.insert(gate_up.begin(), {at + "gate_proj", width});
  if (mlp.fused_gate_up != nullptr)
    gate_up = Stacked(at + mlp.fused_gate_up, {width, width});
  const Segments down = {{at + "down_proj", hidden}};
  AddMatrix(block, Role::kInput, gate_up, hidden);
  if (mlp.bias) AddVector(block, Role::kInputBias, gate_up, ".bias");
  AddMatrix(block, Role::kOutput, down, width);
  if (mlp.bias) AddVector(block, Role::kOutputBias, down, ".bias");
}

void AddRouterWeights(BlockSpec& block, const std::string& at,
                      const Experts& experts, const ModelSpec& model) {
  const Dim hidden = Whole(model.hidden);
  const Dim count = Whole(experts.count);
  const Segments logits = {{at + experts.router_module, count}};
  AddMatrix(block, Role::kInput, logits, hidden).stays_float = true;
  if (const char* norm = experts.router_norm)
    AddVector(block, Role::kRouterNorm, {{at + norm, hidden}}, "");
  if (const char* bias = experts.router_bias)
    AddVector(block, Role::kRouterBias, {{at + bias, count}}, "");
  if (const char* table = experts.router_table) {
    WeightSpec& choices = AddMatrix(block, Role::kRouterTable,
                                    {{at + table, Whole(model.vocabulary)}},
                                    Whole(experts.router.chosen), "");
    choices.form = Form::kIndices;
    choices.bound = experts.count;
  }
  if (experts.latent > 0)
    AddMatrix(block, Role::kLatentInput,
              {{at + experts.latent_input, Whole(experts.latent)}}, hidden);
  if (const char* scales = experts.expert_scales)
    AddVector(block, Role::kExpertScales, {{at + scales, count}}, "");
  if (!experts.bias) return;
  AddVector(block, Role::kInputBias, logits, ".bias");
  // No rank has a better claim to these than another, so all add them.
  AddVector(block, Role::kExpertBiases,
            {{at + "experts.down_proj_bias", count}}, "")
      .columns = hidden;
}

void AddExpertWeights(BlockSpec& block, const std::string& at,
                      const Experts& experts, Dim hidden) {
  const Dim width = Owned(block);
  // The expert's `rows` of a tensor in which each has `height` rows.
  const auto part = [&](const std::string& tensor, Dim rows, int64_t height,
                        int64_t first = 0) {
    return Segments{{.tensor = at + tensor,
                     .rows = rows,
                     .shape = {experts.count, height},
                     .first_row = height * block.expert + first,
                     .transposed = experts.stacking == Stacking::kInterleaved}};
  };
  const std::string gate_up = "experts.gate_up_proj";
  const std::string own = absl::StrCat(at, "experts.", block.expert, ".");
  const int64_t height = experts.width;
  switch (experts.stacking) {
    case Stacking::kNone:
      if (experts.gated)
        AddMatrix(block, Role::kInput, {{own + experts.gate, width}}, hidden);
      AddMatrix(block, experts.gated ? Role::kUp : Role::kInput,
                {{own + experts.up, width}}, hidden);
      AddMatrix(block, Role::kOutput, {{own + experts.down, hidden}}, width);
      return;
    case Stacking::kByProjection:
      AddMatrix(block, Role::kInput, part(experts.gate, width, height), hidden);
      AddMatrix(block, Role::kUp, part(experts.up, width, height), hidden);
      AddMatrix(block, Role::kOutput, part(experts.down, hidden, hidden.units),
                width);
      return;
    case Stacking::kFused:
      if (!experts.gated) {
        AddMatrix(block, Role::kInput, part("experts.up_proj", width, height),
                  hidden, "");
        break;
      }
      AddMatrix(block, Role::kInput, part(gate_up, width, 2 * height), hidden,
                "");
      AddMatrix(block, Role::kUp, part(gate_up, width, 2 * height, height),
                hidden, "");
      break;
    case Stacking::kInterleaved:
      AddMatrix(block, Role::kInput, part(gate_up, Owned(block, 2), 2 * height),
                hidden, "");
      break;
  }
  AddMatrix(block, Role::kOutput,
            part("experts.down_proj", hidden, hidden.units), width, "");
  if (!experts.bias) return;
  AddVector(
      block, Role::kInputBias,
      {{at + gate_up, Whole(1), {experts.count, 2 * height}, block.expert}},
      "_bias")
      .columns = Owned(block, 2);
}

}  // namespace

void ModelBuilder::Add(int layer, const Mlp& mlp) {
  BlockSpec block{.kind = BlockKind::kMlp,
                  .parameters = mlp,
                  .layer = layer,
                  .owned = {"MLP channels", mlp.width}};
  AddJunction(block, *this, mlp.norm, mlp.junction);
  AddMlpWeights(block, At(layer) + mlp.module, mlp, Whole(spec.hidden));
  spec.blocks.push_back(std::move(block));
}

// Each expert is a block, and is cut as an MLP is.
void ModelBuilder::Add(int layer, Experts experts) {
  // transformers may save any family's experts as it holds them.
  for (const char* module : {"mlp.", experts.module}) {
    if (experts.stacking == Stacking::kInterleaved ||
        !Stores(layer,
                absl::StrCat(module, experts.gated ? "experts.gate_up_proj"
                                                   : "experts.up_proj")))
      continue;
    experts.module = module;
    experts.stacking = Stacking::kFused;
  }
  const std::string at = At(layer) + experts.module;
  // Some quantizers take stacked experts apart into a module of this name.
  const std::string experts_at =
      Stores(layer, "moe.experts.0.down_proj.weight") ? At(layer) + "moe." : at;
  const Dim hidden = Whole(spec.hidden);

  BlockSpec router{
      .kind = BlockKind::kRouter, .parameters = experts, .layer = layer};
  AddJunction(router, *this, experts.norm, experts.junction);
  AddRouterWeights(router, at, experts, spec);
  spec.blocks.push_back(std::move(router));

  for (int expert = 0; expert < experts.count; ++expert) {
    BlockSpec block{.kind = BlockKind::kExpert,
                    .layer = layer,
                    .expert = expert,
                    .owned = {"expert channels", experts.width},
                    .min_atom = kMlpAtom,
                    .use = static_cast<double>(experts.router.chosen) /
                           static_cast<double>(experts.count)};
    AddExpertWeights(block, experts_at, experts,
                     experts.latent > 0 ? Whole(experts.latent) : hidden);
    spec.blocks.push_back(std::move(block));
  }

  if (experts.latent > 0) {
    BlockSpec block{.kind = BlockKind::kLatentOutput,
                    .layer = layer,
                    .owned = {"latent channels", experts.latent},
                    .min_atom = kMlpAtom,
                    .shared = {"latents", 1}};
    if (const char* norm = experts.latent_norm)
      AddNorm(block, Role::kInputNorm, experts.norm, at + norm,
              Whole(experts.latent));
    AddMatrix(block, Role::kOutput, {{at + experts.latent_output, hidden}},
              Owned(block));
    spec.blocks.push_back(std::move(block));
  }

  if (experts.shared_width == 0) return;
  BlockSpec shared{.kind = BlockKind::kSharedExpert,
                   .layer = layer,
                   .owned = {"shared channels", experts.shared_width}};
  const std::string parent = experts.shared_outside ? At(layer) : at;
  AddMlpWeights(
      shared, parent + experts.shared + ".",
      {.gated = experts.gated, .fused_gate_up = experts.shared_gate_up},
      hidden);
  if (const char* gate = experts.shared_gate) {
    AddMatrix(shared, Role::kOutputGate, {{parent + gate, Whole(1)}}, hidden)
        .stays_float = true;
  }
  spec.blocks.push_back(std::move(shared));
}

}  // namespace anyshard::model
