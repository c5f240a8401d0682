#include "common/model/binding.h"

#include <map>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tests/common/model/small_model.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace anyshard::model {
namespace {

using ::testing::AllOf;

constexpr char kEmbedding[] = "model.embed_tokens.weight";
constexpr char kHead[] = "lm_head.weight";
constexpr char kKeys[] = "model.layers.0.self_attn.k_proj.weight";
constexpr char kDown[] = "model.layers.0.mlp.down_proj.weight";
constexpr char kTied[] = R"(, "tie_word_embeddings": true)";

struct Tensor {
  std::vector<int64_t> shape;
  std::string dtype = "F16";
  char fill = 1;
};

class BindingTest : public testing::Test {
 protected:
  // Binds a model of one layer to a file that holds `tensors_`.
  absl::Status Bind(const std::string& changes = "") {
    std::vector<std::string> entries;
    std::string data;
    for (const auto& [name, tensor] : tensors_) {
      size_t bytes = tensor.dtype == "I8"           ? 1
                     : tensor.dtype.ends_with("32") ? 4
                                                    : 2;
      for (const int64_t size : tensor.shape) bytes *= size;
      entries.push_back(absl::StrFormat(
          R"("%s":{"dtype":"%s","shape":[%s],"data_offsets":[%d,%d]})", name,
          tensor.dtype, absl::StrJoin(tensor.shape, ","), data.size(),
          data.size() + bytes));
      data.append(bytes, tensor.fill);
    }
    const std::string header = "{" + absl::StrJoin(entries, ",") + "}";
    const uint64_t length = header.size();
    const TempDir folder;
    folder.Write(
        "model.safetensors",
        std::string(reinterpret_cast<const char*>(&length), 8) + header + data);
    model_ = SmallModel(R"("num_hidden_layers": 1)" + changes).value();
    return BindCheckpoint(*checkpoint::Checkpoint::Open(folder.path()).value(),
                          model_);
  }

  const WeightSpec& Weight(int block, Role role) const {
    for (const WeightSpec& weight : model_.blocks.at(block).weights) {
      if (weight.role == role) return weight;
    }
    std::abort();
  }

  void ExpectEnds(const char* embedding, const char* head, bool tied) const {
    EXPECT_EQ(Weight(0, Role::kEmbedding).segments[0].tensor, embedding);
    EXPECT_EQ(Weight(3, Role::kInput).segments[0].tensor, head);
    EXPECT_EQ(model_.blocks[3].tied_to.has_value(), tied);
  }

  ModelSpec model_;
  std::map<std::string, Tensor> tensors_ = {
      {kEmbedding, {{101, 48}}},
      {"model.layers.0.input_layernorm.weight", {{48}}},
      {"model.layers.0.self_attn.q_proj.weight", {{48, 48}}},
      {kKeys, {{16, 48}}},
      {"model.layers.0.self_attn.v_proj.weight", {{16, 48}}},
      {"model.layers.0.self_attn.o_proj.weight", {{48, 48}}},
      {"model.layers.0.post_attention_layernorm.weight", {{48}}},
      {"model.layers.0.mlp.gate_proj.weight", {{37, 48}}},
      {"model.layers.0.mlp.up_proj.weight", {{37, 48}}},
      {kDown, {{48, 37}}},
      {"model.norm.weight", {{48}}},
      {kHead, {{101, 48}}}};
};

TEST_F(BindingTest, MatricesTakeTheirStoredTypes) {
  tensors_[kKeys].dtype = tensors_[kDown].dtype = "BF16";
  ASSERT_OK(Bind());
  EXPECT_EQ(Weight(1, Role::kOutput).segments[0].encoding.format,
            quant::WeightFormat::kF16);
  EXPECT_EQ(Weight(2, Role::kOutput).segments[0].encoding.format,
            quant::WeightFormat::kBF16);
  EXPECT_EQ(Weight(1, Role::kInput).segments[0].encoding.stored, DType::kF16);
  EXPECT_EQ(Weight(1, Role::kInput).segments[1].encoding.stored, DType::kBF16);
  EXPECT_EQ(Weight(1, Role::kInputNorm).segments[0].encoding.stored,
            DType::kF32)
      << "a vector";
}

TEST_F(BindingTest, NamesAMissingTensor) {
  tensors_.erase(kKeys);
  EXPECT_THAT(Bind(), FailsWith(std::string("missing: ") + kKeys));
}

TEST_F(BindingTest, NamesAWrongShapeAndItsFile) {
  tensors_[kDown].shape = {37, 48};
  EXPECT_THAT(
      Bind(),
      AllOf(FailsWith(kDown),
            FailsWith("model.safetensors has shape [37, 48], not [48, 37]")));
}

TEST_F(BindingTest, NamesAWrongType) {
  for (const std::string dtype : {"I8", "I32"}) {
    tensors_[kDown].dtype = dtype;
    EXPECT_THAT(Bind(),
                AllOf(FailsWith(kDown), FailsWith("has type " + dtype)));
  }
}

TEST_F(BindingTest, RefusesAnUnusedTensorUnlessItIsOnTheSkipList) {
  tensors_["model.layers.0.self_attn.rotary_emb.inv_freq"] = {{4}, "F32"};
  EXPECT_OK(Bind());
  tensors_["model.layers.0.mlp.up_proj.bias"] = {{37}};
  EXPECT_THAT(
      Bind(),
      FailsWith("not part of the model: model.layers.0.mlp.up_proj.bias"));
}

TEST_F(BindingTest, ReportsAllKindsTogetherAndBriefly) {
  tensors_[kDown].shape = {48};
  tensors_["extra"] = {{1}};
  EXPECT_THAT(
      Bind(R"(, "num_hidden_layers": 3)"),
      AllOf(FailsWith("missing: model.layers.1."), FailsWith("and 13 more"),
            FailsWith(kDown), FailsWith("extra")));
}

TEST_F(BindingTest, ATieNeedsOnlyTheEmbedding) {
  tensors_.erase(kHead);
  ASSERT_OK(Bind(kTied));
  ExpectEnds(kEmbedding, kEmbedding, true);
  EXPECT_THAT(Bind(), FailsWith("missing: lm_head.weight"));
}

TEST_F(BindingTest, ATieNeedsOnlyTheHead) {
  tensors_.erase(kEmbedding);
  ASSERT_OK(Bind(kTied));
  ExpectEnds(kHead, kHead, true);
  tensors_.erase(kHead);
  EXPECT_THAT(Bind(kTied), FailsWith(std::string("missing: ") + kEmbedding));
}

TEST_F(BindingTest, EqualCopiesAreTiedOnlyIfTheConfigSaysSo) {
  ASSERT_OK(Bind(kTied));
  ExpectEnds(kEmbedding, kEmbedding, true);
  ASSERT_OK(Bind());
  ExpectEnds(kEmbedding, kHead, false);
}

TEST_F(BindingTest, OtherValuesUndoATie) {
  tensors_[kHead].fill = 2;
  ASSERT_OK(Bind(kTied));
  ExpectEnds(kEmbedding, kHead, false);
}

TEST_F(BindingTest, BindsATieWithoutACheckpoint) {
  model_ = SmallModel(std::string(R"("num_hidden_layers": 1)") + kTied).value();
  BindTies(model_);
  ExpectEnds(kEmbedding, kEmbedding, true);
}

}  // namespace
}  // namespace anyshard::model
