// A model whose layers differ must equal a pipeline of two uniform models,
// which the end-to-end tests compare with transformers.

#include <string>

#include "common/model/architectures.h"
#include "common/model/dummy_weights.h"
#include "common/net/conversions.h"
#include "kernels/reference/reference_backend.h"
#include "nlohmann/json.hpp"
#include "tests/support/status_matchers.h"
#include "worker/model/runner.h"
#include "worker/weights/weight_store.h"

namespace anyshard::runner {
namespace {

// For stages of one rank each, which run one after another.
class Mailbox final : public Collective {
 public:
  absl::Status AllReduce(Range, DType, void*, int64_t) override {
    return absl::OkStatus();
  }
  absl::Status AllGather(Range, const void*, int64_t, void*) override {
    return absl::UnimplementedError("AllGather");
  }
  absl::Status Send(int, const void* data, int64_t bytes) override {
    letter_.assign(static_cast<const char*>(data), bytes);
    return absl::OkStatus();
  }
  absl::Status Receive(int, void* data, int64_t bytes) override {
    letter_.copy(static_cast<char*>(data), bytes);
    return absl::OkStatus();
  }
  void Abort(absl::Status) override {}

 private:
  std::string letter_;
};

model::ModelSpec TwoLayers(const char* fields) {
  Json config = Json::parse(fields);
  config.update({{"num_hidden_layers", 2},
                 {"hidden_size", 32},
                 {"vocab_size", 50},
                 {"num_key_value_heads", 2},
                 {"moe_intermediate_size", 24}});
  return model::DescribeModel(config).value();
}

// The logits of a prompt, where stage i runs its layers of `stages[i]`.
std::string LogitsOf(const std::vector<model::ModelSpec>& stages) {
  v1::Step step;
  v1::Chunk& chunk = *step.add_chunks();
  for (const int token : {3, 1, 4, 1, 5, 9, 2, 6}) chunk.add_tokens(token);
  chunk.add_pages(0);
  chunk.set_logits(true);

  Mailbox mailbox;
  std::string logits;
  const int count = static_cast<int>(stages.size());
  for (int stage = 0; stage < count; ++stage) {
    const model::ModelSpec& spec = stages[stage];
    v1::ShardPlan plan;
    plan.set_rank(stage);
    plan.set_stage(stage);
    for (int i = 0; i < count; ++i)
      *plan.add_stages() = net::ToWire({i, i + 1});
    v1::Capacity& capacity = *plan.mutable_capacity();
    capacity.set_pages(1);
    capacity.set_slots(1);
    capacity.set_step_tokens(model::kPageTokens);
    capacity.set_context_tokens(model::kPageTokens);
    for (int i = 0; i < std::ssize(spec.blocks); ++i) {
      if (spec.blocks[i].layer * count / spec.layers != stage) continue;
      v1::BlockShard& shard = *plan.add_shards();
      shard.set_block(i);
      shard.mutable_owned()->set_end(spec.blocks[i].owned.units);
    }

    const std::unique_ptr<Backend> backend = reference::MakeBackend();
    loader::WeightStore store;
    const std::unique_ptr<Runner> runner =
        Runner::Load(spec, plan, *model::MakeDummyWeights(spec), store,
                     *backend, mailbox)
            .value();
    EXPECT_OK(runner->Run(step, [&](const v1::StepResult& result) {
      if (result.more()) logits += result.chunks(0).logits(0).values();
    }));
  }
  return logits;
}

TEST(MixedLayersTest, EachLayerHasItsOwnHeadsRopeNormAndRouter) {
  const model::ModelSpec first = TwoLayers(R"({
      "model_type": "qwen3_moe", "num_attention_heads": 4, "head_dim": 8,
      "num_experts": 3, "num_experts_per_tok": 1,
      "use_sliding_window": true, "sliding_window": 3})");
  const model::ModelSpec second = TwoLayers(R"({
      "model_type": "glm4_moe", "num_attention_heads": 6, "head_dim": 20,
      "rope_theta": 50, "rms_norm_eps": 0.1, "first_k_dense_replace": 0,
      "n_routed_experts": 5, "num_experts_per_tok": 3})");
  model::ModelSpec mixed = first;
  std::erase_if(mixed.blocks,
                [](const model::BlockSpec& block) { return block.layer == 1; });
  for (const model::BlockSpec& block : second.blocks) {
    if (block.layer == 1) mixed.blocks.push_back(block);
  }

  const std::string expected = LogitsOf({first, second});
  ASSERT_EQ(expected.size(), sizeof(float) * 8 * 50);
  EXPECT_EQ(LogitsOf({mixed}), expected);
  EXPECT_NE(LogitsOf({first}), expected);
  EXPECT_NE(LogitsOf({second}), expected);
}

}  // namespace
}  // namespace anyshard::runner
