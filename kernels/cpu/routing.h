#ifndef ANYSHARD_KERNELS_CPU_ROUTING_H_
#define ANYSHARD_KERNELS_CPU_ROUTING_H_

#include <cstdint>

#include "common/model/router.h"
#include "kernels/cpu/kernel_set.h"

namespace anyshard::cpu {

// Does the work of `args` for one row.
void RouteToken(const KernelSet& kernels, const ops::Route& args, int64_t row);

}  // namespace anyshard::cpu

#endif  // ANYSHARD_KERNELS_CPU_ROUTING_H_
