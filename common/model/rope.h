#ifndef ANYSHARD_COMMON_MODEL_ROPE_H_
#define ANYSHARD_COMMON_MODEL_ROPE_H_

#include "common/base/config_reader.h"
#include "common/model/family.h"
#include "common/model/model_spec.h"

namespace anyshard::model {

// Reads the rotary embedding of heads with `head_dim` channels, in its old or
// new spelling, into `model`, whose max_positions is set. Scaling may raise
// that. Returns the gain that latent attention gives both its queries and its
// keys.
double ReadRope(const ConfigReader& config, const Family& family,
                int64_t head_dim, ModelSpec& model);

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_ROPE_H_
