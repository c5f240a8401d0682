// From --device and this machine's GPUs to what a command runs on.

#ifndef ANYSHARD_CLI_LOCAL_DEVICES_H_
#define ANYSHARD_CLI_LOCAL_DEVICES_H_

#include <vector>

#include "absl/status/statusor.h"
#include "cli/options.h"

namespace anyshard::cli {

// A slot for each rank that this machine's GPUs can hold.
struct GpuSlot {
  GpuShare share;
  Gpu gpu;
};

// Each GPU comes once before any comes again.
std::vector<GpuSlot> GpuSlots(const Options& options);

// Fills in `options.gpus`, or leaves it empty for the CPU and logs why. On
// GPUs, a layout whose width no flag gives grows to a rank for each.
absl::Status ChooseDevice(Options& options);

// The same for `plan`, which takes GPUs only where no flag describes workers.
absl::Status ChooseDeviceToPlanFor(Options& options);

// What the local workers would register with, as far as planning goes.
std::vector<v1::Registration> ExpectedWorkers(const Options& options);

}  // namespace anyshard::cli

#endif  // ANYSHARD_CLI_LOCAL_DEVICES_H_
