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
#include "common/base/status.h"
#include "common/model/families/families.h"
#include "nlohmann/json.hpp"

namespace anyshard::model {
namespace {

const Family* FindFamily(const ConfigReader& config) {
  const std::string type = config.Text("model_type", "");
  const std::vector<std::string> classes = config.TextList("architectures");
  std::vector<std::string> known;
  for (const Family* family : kFamilies) {
    known.emplace_back(family->model_type);
    const bool listed =
        absl::c_find_first_of(classes, family->architectures) != classes.end();
    if (type.empty() ? !listed
                     : absl::StripSuffix(type, "_text") != family->model_type)
      continue;
    if (!listed && !classes.empty()) {
      config.Refuse(
          "architectures",
          absl::StrCat("only ", absl::StrJoin(family->architectures, " or "),
                       " is implemented"));
    }
    return family;
  }
  config.Refuse("model_type", absl::StrCat("the supported architectures are ",
                                           absl::StrJoin(known, ", ")));
  return nullptr;
}

void RefuseUnimplemented(const ConfigReader& config, const Family& family) {
  if (const std::string act = config.Text("hidden_act", "silu");
      act != "silu" && act != "swish" && act != family.activation) {
    config.Refuse("hidden_act",
                  absl::StrCat("only ", family.activation, " is implemented"));
  }
  if (!config.Flag("is_causal", true))
    config.Refuse("is_causal", "only causal attention is implemented");
  if (!config.Flag("use_rmsnorm", true))
    config.Refuse("use_rmsnorm", "only RMS norms are implemented");
  for (const char* key : {"norm_head", "norm_softmax"}) {
    if (config.Flag(key, false)) config.Refuse(key, "that is not implemented");
  }
  for (const char* key : {"dual_chunk_attention_config", "llama_4_scaling"}) {
    if (config.Object(key)) config.Refuse(key, "that is not implemented");
  }
  if (!family.heads_vary && config.Object("per_layer_config"))
    config.Refuse("per_layer_config", "this architecture's layers are alike");
}

// Where writers put the text model. Some versions of transformers nest it again
// when they save it, and one saved without its head has no prefix.
void LocateTextModel(const Family& family, bool nested, ModelBuilder& builder) {
  constexpr char kNested[] = "model.language_model.";
  builder.prefix = nested && !builder.is_stored ? kNested : "model.";
  const auto place = [&](const char* prefix) {
    builder.prefix = prefix;
    if (absl::StartsWith(prefix, "language_model."))
      builder.head = "language_model.lm_head";
  };
  if (!builder.is_stored) {
    if (family.prefix != nullptr) place(family.prefix);
    return;
  }
  for (const char* prefix :
       {kNested, "model.", "language_model.model.", "language_model.",
        "model.language_model.model.",
        "model.language_model.language_model.language_model.", "backbone.",
        ""}) {
    if (!builder.is_stored(absl::StrCat(prefix, family.last_norm, ".weight")))
      continue;
    return place(prefix);
  }
}

// A checkpoint may hold tensors on which no logit of the text model depends.
void ListSkippedTensors(ModelBuilder& builder) {
  ModelSpec& model = builder.spec;
  model.skipped_suffixes = {
      // Tables that follow from the config, and Transformer Engine's state.
      "rotary_emb.inv_freq", "rotary_emb.original_inv_freq",
      "rotary_emb.cos_cached", "rotary_emb.sin_cached", ".position_ids",
      "._extra_state",
      // For attention and a KV cache in 8 bits. Ours keep more.
      ".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale",
      ".q_zero_point", ".k_zero_point", ".v_zero_point", ".k_proj.output_scale",
      ".v_proj.output_scale", ".q_proj.output_scale", ".prob_output_scale",
      ".k_proj.k_bias", ".v_proj.v_bias"};
  // TRL's value head.
  model.skipped_prefixes = {"v_head."};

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

ModelSpec ReadSizes(const ConfigReader& config, const Family& family) {
  return {.architecture = family.model_type,
          .layers = family.count_layers != nullptr
                        ? family.count_layers(config)
                        : static_cast<int>(config.Integer("num_hidden_layers",
                                                          1, kMaxLayers)),
          .hidden = config.Integer("hidden_size", 1, kMaxHidden),
          .vocabulary = config.Integer("vocab_size", 1, kMaxAxisUnits),
          .max_positions = config.Integer("max_position_embeddings", 1,
                                          kMaxPositions, family.max_positions)};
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

absl::Status CheckHasPredictor(const ModelBuilder& builder) {
  if (!builder.predictor) {
    return absl::UnimplementedError(absl::StrCat(
        "multi-token prediction is not implemented for ",
        builder.spec.architecture,
        ": leave the speculative method out, or name a draft model"));
  }
  for (const char* key :
       {"num_nextn_predict_layers", "mtp_num_hidden_layers"}) {
    if (builder.config.Integer(key, 0, kMaxLayers, 1) > 0) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        "the checkpoint has no multi-token-prediction layer, since ", key,
        " is 0: leave the speculative method out, or name a draft model"));
  }
  const std::string& tensor =
      builder.predictor->blocks[1].Find(Role::kInput)->segments.front().tensor;
  if (!builder.is_stored || builder.is_stored(tensor)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "the checkpoint has no multi-token-prediction layer, since ", tensor,
      " is missing: leave the speculative method out, or name a draft model"));
}

absl::StatusOr<ModelSpec> DescribePart(const Json& config,
                                       const IsStored& is_stored,
                                       bool predictor) {
  std::vector<std::string> problems;
  const ConfigReader outer(config, problems);
  const Family* family = FindFamily(outer);
  if (family == nullptr) return Refusal(problems);

  const std::optional<ConfigReader> nested = outer.Object("text_config");
  const ConfigReader& text = nested ? *nested : outer;
  ModelBuilder builder{.config = text,
                       .json = nested ? config.at("text_config") : config,
                       .is_stored = is_stored,
                       .spec = ReadSizes(text, *family),
                       .wants_predictor = predictor};
  LocateTextModel(*family, nested.has_value(), builder);
  ListSkippedTensors(builder);
  RefuseUnimplemented(text, *family);
  family->build(builder);
  const bool headless = family->ties_if_headless && is_stored &&
                        !is_stored(builder.head + ".weight");
  const bool tied =
      (outer.Has("tie_word_embeddings") || headless ? outer : text)
          .Flag("tie_word_embeddings", family->ties_by_default || headless);
  const DType dtype = ReadDType(outer, text);
  if (!problems.empty()) return Refusal(problems);

  if (predictor) {
    RETURN_IF_ERROR(CheckHasPredictor(builder));
    builder.spec = *std::move(builder.predictor);
  }
  if (tied) builder.spec.blocks.back().tied_to = 0;
  ForEachEncoding(builder.spec, [&](const WeightSpec&, Encoding& encoding) {
    encoding = Encoding::Floats(dtype);
  });
  for (BlockSpec& block : builder.spec.blocks) {
    if (auto* table = std::get_if<NgramTable>(&block.parameters))
      table->stored = dtype;
  }
  return std::move(builder.spec);
}

}  // namespace

void BuildTextModel(ModelBuilder& model,
                    std::initializer_list<const Family*> families) {
  const std::string type =
      model.config.Text("model_type", (*families.begin())->model_type);
  std::vector<absl::string_view> known;
  for (const Family* family : families) {
    if (type == family->model_type) return family->build(model);
    known.emplace_back(family->model_type);
  }
  model.config.Refuse("model_type", absl::StrCat("the text model must be ",
                                                 absl::StrJoin(known, " or ")));
}

absl::StatusOr<ModelSpec> DescribeModel(const Json& config,
                                        const IsStored& is_stored) {
  return DescribePart(config, is_stored, /*predictor=*/false);
}

absl::StatusOr<ModelSpec> DescribePredictionLayer(const Json& config,
                                                  const IsStored& is_stored) {
  return DescribePart(config, is_stored, /*predictor=*/true);
}

void Quantize(ModelSpec& model, quant::WeightFormat format,
              quant::Scaling scaling) {
  ForEachEncoding(model, [&](const WeightSpec& weight, Encoding& encoding) {
    if (weight.stays_float || quant::IsCoded(encoding.format)) return;
    encoding.format = format;
    encoding.scaling = scaling;
  });
}

}  // namespace anyshard::model
