#ifndef ANYSHARD_KERNELS_REFERENCE_REFERENCE_ROUTING_H_
#define ANYSHARD_KERNELS_REFERENCE_REFERENCE_ROUTING_H_

#include "common/model/router.h"
#include "kernels/view.h"

namespace anyshard::reference {

void Route(const model::RouterSpec& router, View logits, View bias,
           View experts, View weights);

}  // namespace anyshard::reference

#endif  // ANYSHARD_KERNELS_REFERENCE_REFERENCE_ROUTING_H_
