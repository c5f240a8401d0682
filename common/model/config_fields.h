// Reads the fields that many families spell alike. An argument is the value of
// a field that the config leaves out, as in transformers' class for it.

#ifndef ANYSHARD_COMMON_MODEL_CONFIG_FIELDS_H_
#define ANYSHARD_COMMON_MODEL_CONFIG_FIELDS_H_

#include <initializer_list>
#include <string>
#include <vector>

#include "common/model/builder.h"

namespace anyshard::model {

// The first of these spellings that the config has, or else the first of all.
const char* FirstKey(const ConfigReader& config,
                     std::initializer_list<const char*> keys);

// Refuses `key` if it has another value than the one that is implemented.
void RequireFlag(const ConfigReader& config, const char* key, bool value);
void RequireText(const ConfigReader& config, const char* key,
                 const char* value);

Norm ReadNorm(const ModelBuilder& model, double epsilon);

StreamsSpec ReadHyperStreams(const ConfigReader& config);

// The list `key`, which must have one of `names` for each layer. Empty if it is
// absent or wrong. A family without windows calls this only for that check.
std::vector<std::string> ReadLayerTypes(
    const ModelBuilder& model, const std::string& key = "layer_types",
    const std::vector<std::string>& names = {"full_attention",
                                             "sliding_attention"});

// A number for each layer, from a list or from one number for all. True counts
// as 1, and false and null as 0. Empty if `key` is absent or wrong.
std::vector<double> ReadLayerNumbers(const ModelBuilder& model,
                                     const std::string& key);

// The same for a field of the rope, which transformers moves into
// rope_parameters when it saves a config that it has no class for.
std::vector<double> ReadRopeNumbers(const ModelBuilder& model,
                                    const std::string& key);

// For each layer, whether it has experts in place of an MLP.
std::vector<bool> ReadSparseLayers(const ModelBuilder& model,
                                   int64_t first_dense_layers = 0);

// The config need not have an MLP's width if all layers are `sparse`.
Mlp ReadMlp(const ModelBuilder& model, const Norm& norm,
            const std::vector<bool>& sparse = {false});

// Experts behind a softmax router whose chosen weights sum to one.
Experts ReadExperts(const ModelBuilder& model, const Norm& norm,
                    const char* count_key,
                    const char* width_key = "moe_intermediate_size");

// The same under Mixtral's names.
Experts ReadMixtralExperts(const ModelBuilder& model, const Norm& norm);

// Experts of which some are `shared`, and the others lie in groups.
Experts ReadGroupedExperts(const ModelBuilder& model, const Norm& norm,
                           const RouterSpec& defaults, int64_t shared = 1);

// The same behind a sigmoid router with a bias, as in DeepSeek V3.
Experts ReadDeepSeekExperts(const ModelBuilder& model, const Norm& norm,
                            const RouterSpec& defaults, int64_t shared = 1);

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_CONFIG_FIELDS_H_
