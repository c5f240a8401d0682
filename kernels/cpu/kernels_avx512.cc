#define HWY_BASELINE_TARGETS (HWY_AVX3 | HWY_SCALAR)
#define HWY_COMPILE_ONLY_STATIC

#include "kernels/cpu/kernels-inl.h"

namespace anyshard::cpu {

constinit const KernelSet kAvx512Bf16Kernels =
    MakeKernelSet<Extensions{.dot = true, .bf16 = true}>("avx512-bf16");
constinit const KernelSet kAvx512VnniKernels =
    MakeKernelSet<Extensions{.dot = true}>("avx512-vnni");
constinit const KernelSet kAvx512Kernels =
    MakeKernelSet<Extensions{}>("avx512");

}  // namespace anyshard::cpu
