#define HWY_BASELINE_TARGETS (HWY_AVX2 | HWY_SCALAR)
#define HWY_COMPILE_ONLY_STATIC

#include "kernels/cpu/kernels-inl.h"

namespace anyshard::cpu {

constinit const KernelSet kAvx2VnniKernels =
    MakeKernelSet<Extensions{.dot = true}>("avx2-vnni");
constinit const KernelSet kAvx2Kernels = MakeKernelSet<Extensions{}>("avx2");

}  // namespace anyshard::cpu
