// Reads the fields that shape attention, as config_fields.h does the others.

#ifndef ANYSHARD_COMMON_MODEL_ATTENTION_FIELDS_H_
#define ANYSHARD_COMMON_MODEL_ATTENTION_FIELDS_H_

#include <functional>
#include <optional>
#include <vector>

#include "common/model/builder.h"
#include "common/model/rope.h"

namespace anyshard::model {

// Without a default, there are as many KV heads as query heads, and the heads
// divide the hidden size between them.
AttentionHeads ReadHeads(const ModelBuilder& model,
                         AttentionHeads defaults = {});

struct HeadKeys {
  const char* query = "";
  const char* kv = "";
  const char* dim = "";
};

// The heads of some layers, which differ from the `usual` by `keys`.
AttentionHeads ReadOtherHeads(const ConfigReader& config, AttentionHeads usual,
                              HeadKeys keys,
                              std::optional<int64_t> dim = std::nullopt);

struct HeadsByType {
  AttentionHeads full, sliding;
};

// What per_layer_config makes of the `usual` heads. That is how transformers
// saves what a publisher spells in its own way, which is otherwise `published`.
HeadsByType ReadHeadsByType(const ModelBuilder& model,
                            const std::vector<int64_t>& windows,
                            AttentionHeads usual, HeadsByType published);

// For each layer, sliding_window, unless layer_types gives it full attention.
// Without that list, `is_full` does.
std::vector<int64_t> ReadWindows(
    const ModelBuilder& model, int64_t window,
    const std::function<bool(int layer)>& is_full = nullptr);
// The same as in Qwen's configs, where use_sliding_window turns them on. Given
// a default, max_window_layers stands in for an absent layer_types.
std::vector<int64_t> ReadQwenWindows(const ModelBuilder& model,
                                     std::optional<int64_t> max_window_layers);

// Without a rope, and with one.
LatentAttention ReadLatentSizes(const ModelBuilder& model,
                                const LatentAttention& defaults);
LatentAttention ReadLatentAttention(ModelBuilder& model,
                                    const LatentAttention& defaults,
                                    RopeOptions rope = {});

Indexer ReadIndexer(const ModelBuilder& model, const LatentAttention& latent,
                    int64_t heads);

// The tokens that one cached vector of each of `dims` stands for.
int64_t ReadPool(const ConfigReader& config, const char* key, int64_t usual,
                 std::initializer_list<int64_t> dims);

// For a family that has an indexer in every layer of latent attention.
void RefuseSharedIndexers(const ModelBuilder& model);

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_ATTENTION_FIELDS_H_
