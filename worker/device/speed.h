#ifndef ANYSHARD_WORKER_DEVICE_SPEED_H_
#define ANYSHARD_WORKER_DEVICE_SPEED_H_

#include "absl/status/statusor.h"
#include "anyshard/v1/cluster.pb.h"
#include "kernels/device.h"

namespace anyshard::device {

// Times the device's BF16 matmuls for about 0.4 s. It goes by the wall clock,
// so that quotas and busy neighbours show. No session may be open.
absl::StatusOr<v1::Speed> MeasureSpeed(Device& device, int threads);

}  // namespace anyshard::device

#endif  // ANYSHARD_WORKER_DEVICE_SPEED_H_
