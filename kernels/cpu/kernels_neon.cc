#define HWY_BASELINE_TARGETS (HWY_NEON | HWY_SCALAR)
#define HWY_COMPILE_ONLY_STATIC

#include "kernels/cpu/kernels-inl.h"

namespace anyshard::cpu {

constinit const KernelSet kNeonDotKernels =
    MakeKernelSet<Extensions{.dot = true}>("neon-dot");
constinit const KernelSet kNeonKernels = MakeKernelSet<Extensions{}>("neon");

}  // namespace anyshard::cpu
