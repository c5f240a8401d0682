#include "common/model/architectures.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "common/model/builder.h"

namespace anyshard::model {
namespace {

// cuBLAS's fastest kernels take only multiples of 8 rows, and the CPU's work on
// panels of 64.
constexpr int64_t kVocabularyAtom = 64;

const Family* FindFamily(const ConfigReader& config) {
  const std::string type = config.Text("model_type", "");
  const std::vector<std::string> classes = config.TextList("architectures");
  std::vector<std::string> known;
  for (const Family& family : Families()) {
    known.emplace_back(family.model_type);
    const bool listed =
        absl::c_find_first_of(classes, family.architectures) != classes.end();
    if (type.empty() ? !listed
                     : absl::StripSuffix(type, "_text") != family.model_type)
      continue;
    if (!listed && !classes.empty()) {
      config.Refuse(
          "architectures",
          absl::StrCat("only ", absl::StrJoin(family.architectures, " or "),
                       " is implemented"));
    }
    return &family;
  }
  config.Refuse("model_type", absl::StrCat("the supported architectures are ",
                                           absl::StrJoin(known, ", ")));
  return nullptr;
}

void RefuseUnimplemented(const ConfigReader& config) {
  if (const std::string act = config.Text("hidden_act", "silu");
      act != "silu" && act != "swish") {
    config.Refuse("hidden_act", "only silu is implemented");
  }
  if (!config.Flag("is_causal", true))
    config.Refuse("is_causal", "only causal attention is implemented");
  if (!config.Flag("use_rmsnorm", true))
    config.Refuse("use_rmsnorm", "only RMS norms are implemented");
  for (const char* key : {"norm_head", "norm_softmax"}) {
    if (config.Flag(key, false)) config.Refuse(key, "that is not implemented");
  }
  for (const char* key : {"dual_chunk_attention_config", "per_layer_config"}) {
    if (config.Object(key)) config.Refuse(key, "that is not implemented");
  }
}

// Where writers put the text model. Some versions of transformers nest it again
// when they save it, and one saved without its head has no prefix.
void LocateTextModel(bool nested, ModelBuilder& builder) {
  constexpr char kNested[] = "model.language_model.";
  builder.prefix = nested && !builder.is_stored ? kNested : "model.";
  if (!builder.is_stored) return;
  for (const char* prefix :
       {kNested, "model.",
        "model.language_model.language_model.language_model.", ""}) {
    if (!builder.is_stored(absl::StrCat(prefix, "norm.weight"))) continue;
    builder.prefix = prefix;
    return;
  }
}

// A checkpoint may hold tensors on which no logit of the text model depends.
void ListSkippedTensors(ModelBuilder& builder) {
  ModelSpec& model = builder.model;
  model.skipped_suffixes = {
      // Tables that follow from the config, and Transformer Engine's state.
      "rotary_emb.inv_freq", "rotary_emb.original_inv_freq",
      "rotary_emb.cos_cached", "rotary_emb.sin_cached", ".position_ids",
      "._extra_state",
      // For attention and a KV cache in 8 bits. Ours keep more.
      ".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale",
      ".q_zero_point", ".k_zero_point", ".v_zero_point", ".k_proj.output_scale",
      ".v_proj.output_scale"};
  // TRL's value head.
  model.skipped_prefixes = {"v_head."};
  if (builder.family.mixer == Mixer::kHybrid) {
    for (const char* parent : {"", "model.", "model.language_model."}) {
      for (const char* module : {"visual.", "mtp."})
        model.skipped_prefixes.push_back(absl::StrCat(parent, module));
    }
  }

  // Layers that predict further tokens follow the last. A config may have lost
  // count of them, but they alone have an eh_proj.
  int64_t counted = 0;
  for (const char* key : {"num_nextn_predict_layers", "num_mtp_layers"})
    counted = std::max(counted, builder.config.Integer(key, 0, kMaxLayers, 0));
  for (int layer = model.layers;
       layer < model.layers + counted ||
       (builder.is_stored &&
        builder.is_stored(builder.At(layer) + "eh_proj.weight"));
       ++layer) {
    model.skipped_prefixes.push_back(builder.At(layer));
  }
}

Part ReadHybrid(ModelBuilder& builder) {
  const int64_t interval =
      builder.config.Integer("full_attention_interval", 1, kMaxLayers, 4);
  return [interval,
          types = ReadLayerTypes(builder, "layer_types",
                                 {"linear_attention", "full_attention"}),
          attention = ReadAttention(builder),
          delta_net = ReadDeltaNet(builder)](int layer) {
    const bool full = types.empty() ? (layer + 1) % interval == 0
                                    : types[layer] == "full_attention";
    (full ? attention : delta_net)(layer);
  };
}

Part ReadMixer(ModelBuilder& builder) {
  switch (builder.family.mixer) {
    case Mixer::kLatent:
    case Mixer::kIndexedLatent:
      return ReadLatentAttention(builder);
    case Mixer::kHybrid:
      return ReadHybrid(builder);
    case Mixer::kAttention:
      break;
  }
  return ReadAttention(builder);
}

void ReadSizes(ModelBuilder& builder) {
  const ConfigReader& config = builder.config;
  ModelSpec& model = builder.model;
  model.architecture = builder.family.model_type;
  model.layers =
      static_cast<int>(config.Integer("num_hidden_layers", 1, kMaxLayers));
  model.hidden = config.Integer("hidden_size", 1, kMaxHidden);
  model.vocabulary = config.Integer("vocab_size", 1, kMaxAxisUnits);
  model.max_positions =
      config.Integer("max_position_embeddings", 1, kMaxPositions,
                     builder.family.max_positions);
  model.norm_epsilon = static_cast<float>(
      config.Number("rms_norm_eps", builder.family.norm_epsilon));
}

void AddBlocks(const Part& mixer, const Part& feed_forward, bool tied,
               ModelBuilder& builder) {
  ModelSpec& model = builder.model;
  const Axis vocabulary{"vocabulary rows", model.vocabulary};

  BlockSpec embedding{
      .kind = BlockKind::kEmbedding, .owned = vocabulary, .use = 0};
  embedding.min_atom = kVocabularyAtom;
  AddMatrix(
      embedding, Role::kEmbedding,
      {{builder.prefix + builder.family.names.embedding, Owned(embedding)}},
      builder.hidden());
  model.blocks.push_back(std::move(embedding));

  for (int layer = 0; layer < model.layers; ++layer) {
    mixer(layer);
    feed_forward(layer);
  }

  BlockSpec head{
      .kind = BlockKind::kHead, .layer = model.layers - 1, .owned = vocabulary};
  head.min_atom = kVocabularyAtom;
  builder.AddNorm(head, Role::kInputNorm, builder.prefix + "norm",
                  model.hidden);
  AddMatrix(head, Role::kInput, {{"lm_head", Owned(head)}}, builder.hidden());
  if (tied) head.tied_to = 0;
  model.blocks.push_back(std::move(head));
}

DType ReadDType(const ConfigReader& outer, const ConfigReader& text) {
  const ConfigReader& config =
      text.Has("dtype") || text.Has("torch_dtype") ? text : outer;
  const std::string name =
      config.Text(config.Has("dtype") ? "dtype" : "torch_dtype", "bfloat16");
  if (absl::EndsWith(name, "bfloat16")) return DType::kBF16;
  return absl::EndsWith(name, "float16") ? DType::kF16 : DType::kF32;
}

// Calls `change` with the encoding of every segment of a matrix.
template <typename Change>
void ForEachEncoding(ModelSpec& model, Change change) {
  for (BlockSpec& block : model.blocks) {
    for (WeightSpec& weight : block.weights) {
      if (!weight.is_matrix()) continue;
      for (Segment& segment : weight.segments) change(weight, segment.encoding);
    }
  }
}

absl::Status Refusal(const std::vector<std::string>& problems) {
  return absl::InvalidArgumentError(
      absl::StrCat("config.json: ", absl::StrJoin(problems, "; ")));
}

}  // namespace

absl::StatusOr<ModelSpec> DescribeModel(const Json& config,
                                        const IsStored& is_stored) {
  std::vector<std::string> problems;
  const ConfigReader outer(config, problems);
  const Family* family = FindFamily(outer);
  if (family == nullptr) return Refusal(problems);

  const std::optional<ConfigReader> nested = outer.Object("text_config");
  ModelBuilder builder{nested ? *nested : outer, *family, is_stored};
  ReadSizes(builder);
  LocateTextModel(nested.has_value(), builder);
  ListSkippedTensors(builder);
  RefuseUnimplemented(builder.config);
  const Part mixer = ReadMixer(builder);
  const Part feed_forward = ReadFeedForward(builder);
  const bool tied = (outer.Has("tie_word_embeddings") ? outer : builder.config)
                        .Flag("tie_word_embeddings", false);
  const DType dtype = ReadDType(outer, builder.config);
  if (!problems.empty()) return Refusal(problems);

  AddBlocks(mixer, feed_forward, tied, builder);
  ForEachEncoding(builder.model, [&](const WeightSpec&, Encoding& encoding) {
    encoding = Encoding::Floats(dtype);
  });
  return std::move(builder.model);
}

void Quantize(ModelSpec& model, quant::WeightFormat format) {
  ForEachEncoding(model, [&](const WeightSpec& weight, Encoding& encoding) {
    if (!weight.stays_float && !quant::IsCoded(encoding.format))
      encoding.format = format;
  });
}

}  // namespace anyshard::model
