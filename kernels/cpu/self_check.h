#ifndef ANYSHARD_KERNELS_CPU_SELF_CHECK_H_
#define ANYSHARD_KERNELS_CPU_SELF_CHECK_H_

#include <span>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/cpu/kernel_set.h"

namespace anyshard::cpu {

// Runs every operation with `kernels` on a small ragged problem, and names the
// first whose bits differ from those of the portable set. Takes a few
// milliseconds.
absl::Status SelfCheck(const KernelSet& kernels);

// The fastest of `sets` that passes its self-check, with a warning for each one
// passed over. If `name` is not empty, that set or an error.
absl::StatusOr<const KernelSet*> ChooseKernelSet(
    std::span<const KernelSet* const> sets, absl::string_view name);

}  // namespace anyshard::cpu

#endif  // ANYSHARD_KERNELS_CPU_SELF_CHECK_H_
