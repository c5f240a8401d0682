#ifndef ANYSHARD_COMMON_MODEL_CACHE_SCALES_H_
#define ANYSHARD_COMMON_MODEL_CACHE_SCALES_H_

#include "absl/status/status.h"
#include "common/checkpoint/checkpoint.h"
#include "common/model/model_spec.h"

namespace anyshard::model {

// Gives the blocks of `model` the scales that `checkpoint` has for an FP8
// cache. Values without a scale take that of the keys. Fails, naming the
// tensor, if there is one that such a cache cannot honour. No other cache needs
// this.
absl::Status ReadCacheScales(const checkpoint::Checkpoint& checkpoint,
                             ModelSpec& model);

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_CACHE_SCALES_H_
