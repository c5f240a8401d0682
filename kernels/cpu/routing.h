#ifndef ANYSHARD_KERNELS_CPU_ROUTING_H_
#define ANYSHARD_KERNELS_CPU_ROUTING_H_

#include <cstdint>

#include "common/model/router.h"
#include "kernels/cpu/kernel_set.h"

namespace anyshard::cpu {

// ops::Route for one token with `count` logits. `bias` may be null.
void RouteToken(const KernelSet& kernels, const model::RouterSpec& router,
                const float* logits, const float* bias, int64_t count,
                int32_t* experts, float* weights);

}  // namespace anyshard::cpu

#endif  // ANYSHARD_KERNELS_CPU_ROUTING_H_
