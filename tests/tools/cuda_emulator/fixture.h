#ifndef ANYSHARD_TESTS_TOOLS_CUDA_EMULATOR_FIXTURE_H_
#define ANYSHARD_TESTS_TOOLS_CUDA_EMULATOR_FIXTURE_H_

#include <cuda_runtime.h>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/kernels/cuda/device_array.h"
#include "tools/cuda_emulator/emulator.h"

// The call gives `result`, and the emulator's diagnosis contains `reason`.
#define EXPECT_REFUSED(call, result, reason)           \
  do {                                                 \
    EXPECT_EQ(call, result);                           \
    EXPECT_THAT(::anyshard::emulator::LastDiagnosis(), \
                ::testing::HasSubstr(reason));         \
  } while (false)

namespace anyshard::emulator {

using cuda::DeviceArray;

// Each test has three new devices of 1 MiB, and a stream on the first.
class EmulatorTest : public testing::Test {
 protected:
  static constexpr size_t kMemoryBytes = 1 << 20;

  void SetUp() override {
    Configure({.devices = 3, .memory_bytes = kMemoryBytes});
    ASSERT_EQ(cudaStreamCreate(&stream), cudaSuccess);
  }

  cudaStream_t stream = nullptr;
};

// A launch with none of the help that the product's Launch gives.
template <typename Kernel, typename... Arguments>
cudaError_t RawLaunch(Kernel kernel, const cudaLaunchConfig_t& config,
                      Arguments... arguments) {
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// The graph of what `queue` puts on `stream`.
template <typename Function>
cudaGraphExec_t Capture(cudaStream_t stream, Function queue) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  EXPECT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal),
            cudaSuccess);
  queue();
  EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  EXPECT_EQ(cudaGraphInstantiate(&executable, graph), cudaSuccess);
  EXPECT_EQ(cudaGraphDestroy(graph), cudaSuccess);
  return executable;
}

}  // namespace anyshard::emulator

#endif  // ANYSHARD_TESTS_TOOLS_CUDA_EMULATOR_FIXTURE_H_
