// Dense MLPs and mixtures of experts. Each expert is a block, cut as an MLP is.

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "common/model/builder.h"

namespace anyshard::model {
namespace {

constexpr int64_t kMlpAtom = 128;

struct FeedForward {
  int64_t width = 0;
  bool bias = false;
  std::vector<bool> sparse;  // For each layer.
  int64_t experts = 0;
  int64_t expert_width = 0;
  int64_t shared_width = 0;
};

// A gated MLP whose tensors' names start with `at`.
BlockSpec MlpBlock(const ModelBuilder& builder, BlockSpec block,
                   const std::string& at, bool bias) {
  block.min_atom = kMlpAtom;
  const char* fused = builder.family.names.fused_gate_up;
  const std::vector<Segment> gate_up =
      fused != nullptr ? Stacked(at + fused, {Owned(block), Owned(block)})
                       : std::vector<Segment>{{at + "gate_proj", Owned(block)},
                                              {at + "up_proj", Owned(block)}};
  const std::vector<Segment> down = {{at + "down_proj", builder.hidden()}};
  AddMatrix(block, Role::kInput, gate_up, builder.hidden());
  if (bias) AddBias(block, Role::kInputBias, gate_up);
  AddMatrix(block, Role::kOutput, down, Owned(block));
  if (bias) AddBias(block, Role::kOutputBias, down);
  return block;
}

void AddNorms(const ModelBuilder& builder, BlockSpec& block) {
  const std::string at = builder.At(block.layer);
  builder.AddNorm(block, Role::kInputNorm, at + "post_attention_layernorm",
                  builder.model.hidden);
  if (const char* norm = builder.family.names.mlp_output_norm)
    builder.AddNorm(block, Role::kOutputNorm, at + norm, builder.model.hidden);
}

// `at` starts the names of the layer's experts. If `fused`, they all lie in two
// tensors.
BlockSpec ExpertBlock(const ModelBuilder& builder, const FeedForward& sizes,
                      const std::string& at, bool fused, int layer,
                      int expert) {
  const Experts& names = builder.family.experts;
  const int64_t hidden = builder.model.hidden;
  const int64_t width = sizes.expert_width;
  BlockSpec block{.kind = BlockKind::kExpert,
                  .layer = layer,
                  .expert = expert,
                  .owned = {"expert channels", width},
                  .min_atom = kMlpAtom,
                  .use = static_cast<double>(builder.model.router.chosen) /
                         static_cast<double>(sizes.experts)};
  const std::string own = absl::StrCat(at, expert, ".");
  AddMatrix(block, Role::kInput, {{own + names.gate, Owned(block)}},
            builder.hidden());
  AddMatrix(block, Role::kUp, {{own + names.up, Owned(block)}},
            builder.hidden());
  AddMatrix(block, Role::kOutput, {{own + names.down, builder.hidden()}},
            Owned(block));
  if (fused) {
    const std::vector<int64_t> shape = {sizes.experts, 2 * width, hidden};
    block.weights[0].segments = {
        {at + "gate_up_proj", Owned(block), shape, 2 * width * expert}};
    block.weights[1].segments = {
        {at + "gate_up_proj", Owned(block), shape, 2 * width * expert + width}};
    block.weights[2].segments = {{at + "down_proj",
                                  builder.hidden(),
                                  {sizes.experts, hidden, width},
                                  hidden * expert}};
  }
  return block;
}

void AddMixture(ModelBuilder& builder, const FeedForward& sizes, int layer) {
  const Experts& names = builder.family.experts;
  std::vector<BlockSpec>& blocks = builder.model.blocks;
  const bool fused =
      builder.is_stored &&
      builder.is_stored(builder.At(layer) + "mlp.experts.gate_up_proj");
  const std::string at =
      absl::StrCat(builder.At(layer), fused ? "mlp" : names.module, ".");

  BlockSpec router{.kind = BlockKind::kRouter, .layer = layer};
  AddNorms(builder, router);
  AddMatrix(router, Role::kInput, {{at + "gate", Whole(sizes.experts)}},
            builder.hidden())
      .stays_float = true;
  if (names.bias != nullptr)
    router.weights.push_back(
        {.role = Role::kRouterBias,
         .segments = {{at + names.bias, Whole(sizes.experts)}}});
  blocks.push_back(std::move(router));

  for (int expert = 0; expert < sizes.experts; ++expert)
    blocks.push_back(
        ExpertBlock(builder, sizes, at + "experts.", fused, layer, expert));

  if (sizes.shared_width == 0) return;
  blocks.push_back(MlpBlock(builder,
                            {.kind = BlockKind::kSharedExpert,
                             .layer = layer,
                             .owned = {"shared channels", sizes.shared_width}},
                            absl::StrCat(at, names.shared, "."),
                            /*bias=*/false));
  if (names.shared_gate != nullptr) {
    AddMatrix(blocks.back(), Role::kOutputGate,
              {{at + names.shared_gate, Whole(1)}}, builder.hidden())
        .stays_float = true;
  }
}

std::vector<bool> ReadSparseLayers(const ModelBuilder& builder) {
  const ConfigReader& config = builder.config;
  const std::vector<std::string> types =
      ReadLayerTypes(builder, "mlp_layer_types", {"dense", "sparse"});
  const int64_t first = config.Integer("first_k_dense_replace", 0, kMaxLayers,
                                       builder.family.experts.dense_layers);
  const int64_t step = config.Integer("decoder_sparse_step", 1, kMaxLayers, 1);
  const std::vector<int64_t> dense = config.IntegerList("mlp_only_layers");
  if (config.Integer("moe_layer_freq", 1, kMaxLayers, 1) != 1)
    config.Refuse("moe_layer_freq", "only 1 is implemented");
  std::vector<bool> sparse(builder.model.layers);
  for (int i = 0; i < builder.model.layers; ++i) {
    sparse[i] = types.empty() ? i >= first && (i + 1) % step == 0 &&
                                    !absl::c_linear_search(dense, i)
                              : types[i] == "sparse";
  }
  return sparse;
}

void ReadGroups(const ModelBuilder& builder, int64_t experts,
                RouterSpec& router) {
  const ConfigReader& config = builder.config;
  const Experts& defaults = builder.family.experts;
  router.sigmoid = true;
  router.scale = static_cast<float>(
      config.Number("routed_scaling_factor", defaults.scale));
  for (const char* key : {"scoring_func", "score_function"}) {
    if (config.Text(key, "sigmoid") != "sigmoid")
      config.Refuse(key, "this architecture routes by sigmoid");
  }
  if (config.Text("topk_method", "noaux_tc") != "noaux_tc")
    config.Refuse("topk_method", "only noaux_tc is implemented");
  if (!config.Flag("moe_router_enable_expert_bias", true))
    config.Refuse("moe_router_enable_expert_bias",
                  "this architecture's router has a bias");

  router.groups = config.Integer("n_group", 1, kMaxExperts, defaults.groups);
  router.kept_groups =
      config.Integer("topk_group", 1, kMaxExperts, defaults.kept_groups);
  if (experts % router.groups != 0 ||
      (router.groups > 1 && experts < 2 * router.groups)) {
    config.Refuse("n_group",
                  absl::StrCat("must divide the ", experts,
                               " experts into groups of two or more"));
  } else if (router.kept_groups > router.groups ||
             router.kept_groups * (experts / router.groups) < router.chosen) {
    config.Refuse("topk_group",
                  "must be at most n_group, and leave num_experts_per_tok "
                  "experts to choose from");
  }
}

void ReadExperts(ModelBuilder& builder, FeedForward& sizes) {
  const ConfigReader& config = builder.config;
  const Experts& names = builder.family.experts;
  RouterSpec& router = builder.model.router;
  std::string count_key = names.count_key;
  for (const char* spelling : {"num_local_experts", "num_experts"}) {
    if (!config.Has(count_key) && config.Has(spelling)) count_key = spelling;
  }
  sizes.sparse = ReadSparseLayers(builder);
  sizes.experts = config.Integer(
      count_key, 1,
      std::min(kMaxExperts, kMaxBlocks / builder.model.layers - 3));
  sizes.expert_width = config.Integer(names.width_key, 1, kMaxHidden);
  if (names.shared_width_key != nullptr) {
    sizes.shared_width = config.Integer(names.shared_width_key, 0, kMaxHidden);
  } else if (names.shared_count_key != nullptr &&
             !config.IsNull(names.shared_count_key)) {
    sizes.shared_width = config.Integer(names.shared_count_key, 0,
                                        kMaxAxisUnits / kMaxHidden, 1) *
                         config.Integer("moe_shared_expert_intermediate_size",
                                        1, kMaxHidden, sizes.expert_width);
  }
  if (config.WasRefused(count_key)) return;
  router.chosen = config.Integer("num_experts_per_tok", 1,
                                 std::min(kMaxChosenExperts, sizes.experts));
  router.normalize = names.normalize.Holds(config) &&
                     (router.chosen > 1 || names.normalizes_one);
  if (names.bias != nullptr) ReadGroups(builder, sizes.experts, router);
}

}  // namespace

Part ReadFeedForward(ModelBuilder& builder) {
  FeedForward sizes{.bias = builder.family.mlp_bias.Holds(builder.config),
                    .sparse = std::vector<bool>(builder.model.layers)};
  if (builder.family.experts.count_key != nullptr) ReadExperts(builder, sizes);
  if (absl::c_linear_search(sizes.sparse, false))
    sizes.width = builder.config.Integer("intermediate_size", 1, kMaxAxisUnits);
  return [&builder, sizes = std::move(sizes)](int layer) {
    if (sizes.sparse[layer]) return AddMixture(builder, sizes, layer);
    BlockSpec block{.kind = BlockKind::kMlp,
                    .layer = layer,
                    .owned = {"MLP channels", sizes.width}};
    AddNorms(builder, block);
    builder.model.blocks.push_back(MlpBlock(
        builder, std::move(block), builder.At(layer) + "mlp.", sizes.bias));
  };
}

}  // namespace anyshard::model
