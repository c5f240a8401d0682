#include "kernels/cpu/kernel_set.h"

#include "hwy/targets.h"

#if HWY_ARCH_X86_64
#include <cpuid.h>
#elif HWY_ARCH_ARM_A64
#include <sys/auxv.h>
#endif

namespace anyshard::cpu {
namespace {

// Whether there is a dot product of bytes for vectors of up to 256 bits.
[[maybe_unused]] bool HasByteDot() {
#if HWY_ARCH_X86_64
  constexpr unsigned kAvxVnni = 1 << 4;
  unsigned eax = 0, unused = 0;
  return __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) != 0 &&
         (eax & kAvxVnni) != 0;
#elif HWY_ARCH_ARM_A64
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}

}  // namespace

std::vector<const KernelSet*> SupportedKernelSets() {
  std::vector<const KernelSet*> sets;
  [[maybe_unused]] const int64_t targets = hwy::SupportedTargets();
#if HWY_ARCH_X86_64
  if ((targets & HWY_AVX3) != 0) {
    const bool vnni = __builtin_cpu_supports("avx512vnni");
    if (vnni && __builtin_cpu_supports("avx512bf16"))
      sets.push_back(&kAvx512Bf16Kernels);
    if (vnni) sets.push_back(&kAvx512VnniKernels);
    sets.push_back(&kAvx512Kernels);
  }
  if ((targets & HWY_AVX2) != 0) {
    if (HasByteDot()) sets.push_back(&kAvx2VnniKernels);
    sets.push_back(&kAvx2Kernels);
  }
#elif HWY_ARCH_ARM_A64
  if ((targets & HWY_NEON) != 0) {
    if (HasByteDot()) sets.push_back(&kNeonDotKernels);
    sets.push_back(&kNeonKernels);
  }
#endif
  sets.push_back(&kPortableKernels);
  return sets;
}

}  // namespace anyshard::cpu
