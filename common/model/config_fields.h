// Reads the fields that many families spell alike. An argument is the value of
// a field that the config leaves out, as in transformers' class for it.

#ifndef ANYSHARD_COMMON_MODEL_CONFIG_FIELDS_H_
#define ANYSHARD_COMMON_MODEL_CONFIG_FIELDS_H_

#include <optional>
#include <string>
#include <vector>

#include "common/model/builder.h"

namespace anyshard::model {

Norm ReadNorm(const ModelBuilder& model, double epsilon);

// Without a default, there are as many KV heads as query heads, and the heads
// divide the hidden size between them.
AttentionHeads ReadHeads(const ModelBuilder& model,
                         AttentionHeads defaults = {});

// The list `key`, which must have one of `names` for each layer. Empty if it is
// absent or wrong. A family without windows calls this only for that check.
std::vector<std::string> ReadLayerTypes(
    const ModelBuilder& model, const std::string& key = "layer_types",
    const std::vector<std::string>& names = {"full_attention",
                                             "sliding_attention"});

// For each layer, sliding_window, unless layer_types gives it full attention.
std::vector<int64_t> ReadWindows(const ModelBuilder& model, int64_t window);
// The same as in Qwen's configs, where use_sliding_window turns them on. Given
// a default, max_window_layers stands in for an absent layer_types.
std::vector<int64_t> ReadQwenWindows(const ModelBuilder& model,
                                     std::optional<int64_t> max_window_layers);

// For each layer, whether it has experts in place of an MLP.
std::vector<bool> ReadSparseLayers(const ModelBuilder& model,
                                   int64_t first_dense_layers = 0);

// The config need not have an MLP's width if all layers are `sparse`.
Mlp ReadMlp(const ModelBuilder& model, const Norm& norm,
            const std::vector<bool>& sparse = {false});

// Experts behind a softmax router whose chosen weights sum to one.
Experts ReadExperts(const ModelBuilder& model, const Norm& norm,
                    std::string count_key,
                    const char* width_key = "moe_intermediate_size");

// Experts as DeepSeek V3 has them: some are shared, and the others lie in
// groups behind a sigmoid router with a bias.
Experts ReadDeepSeekExperts(const ModelBuilder& model, const Norm& norm,
                            const RouterSpec& defaults,
                            const char* count_key = "n_routed_experts",
                            const char* shared_key = "n_shared_experts");

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_CONFIG_FIELDS_H_
