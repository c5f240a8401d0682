#include <cublas_v2.h>
#include <cuda_bf16.h>

#include <cstdlib>
#include <functional>
#include <optional>
#include <thread>

#include "kernels/cuda/status.h"
#include "tests/tools/cuda_emulator/fixture.h"

namespace anyshard::emulator {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsNan;
using EmulatedRuntimeTest = EmulatorTest;

__global__ void Add(int* sum, int term) { *sum += term; }

int* PinnedZero() {
  int* pinned = nullptr;
  EXPECT_EQ(cudaMallocHost(&pinned, sizeof(int)), cudaSuccess);
  *pinned = 0;
  return pinned;
}

// The first byte of each visible device's UUID.
std::vector<int> Visible(const char* list) {
  setenv("CUDA_VISIBLE_DEVICES", list, 1);
  Configure({.devices = 3});
  unsetenv("CUDA_VISIBLE_DEVICES");
  std::vector<int> visible;
  cudaDeviceProp properties;
  for (int i = 0; cudaGetDeviceProperties(&properties, i) == cudaSuccess; ++i)
    visible.push_back(properties.uuid.bytes[0]);
  return visible;
}

TEST_F(EmulatedRuntimeTest, HonoursVisibleDevices) {
  EXPECT_THAT(Visible("2,0"), ElementsAre(2, 0));
  EXPECT_THAT(Visible("1,-1,0"), ElementsAre(1));
  EXPECT_THAT(Visible("GPU-02e0,1"), ElementsAre(2, 1));
  EXPECT_THAT(Visible("1,1"), ElementsAre());
  EXPECT_THAT(Visible(""), ElementsAre());
  int count = 0;
  EXPECT_EQ(cudaGetDeviceCount(&count), cudaErrorNoDevice);
}

TEST_F(EmulatedRuntimeTest, NeedsADriverThatIsNewEnough) {
  for (const Options& options :
       {Options{.has_driver = false}, Options{.driver_version = 12040}}) {
    Configure(options);
    int count = 0;
    const absl::Status status = CUDA_STATUS(cudaGetDeviceCount(&count));
    EXPECT_EQ(status.code(), absl::StatusCode::kFailedPrecondition);
    EXPECT_THAT(status.ToString(), HasSubstr("cudaGetDeviceCount: the driver"));
  }
}

TEST_F(EmulatedRuntimeTest, MemoryIsGarbageAndRunsOut) {
  EXPECT_THAT(DeviceArray<float>(3).Read(), Each(IsNan()));
  void* most = nullptr;
  void* more = nullptr;
  ASSERT_EQ(cudaMalloc(&most, kMemoryBytes - 256), cudaSuccess);
  EXPECT_EQ(cudaMalloc(&more, 257), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaGetLastError(), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  EXPECT_REFUSED(cudaFreeHost(most), cudaErrorInvalidValue, "not its to free");
  EXPECT_EQ(cudaFree(most), cudaSuccess);
  EXPECT_REFUSED(cudaFree(most), cudaErrorInvalidValue, "not its to free");
  EXPECT_EQ(cudaMalloc(&more, kMemoryBytes), cudaSuccess);
}

TEST_F(EmulatedRuntimeTest, WorkWaitsUntilSomebodyAsksForIt) {
  int* sum = PinnedZero();
  cudaEvent_t event;
  cudaStream_t other;
  ASSERT_EQ(cudaEventCreate(&event), cudaSuccess);
  ASSERT_EQ(cudaStreamCreate(&other), cudaSuccess);
  ASSERT_EQ(RawLaunch(Add, {1, 1, 0, stream}, sum, 1), cudaSuccess);
  ASSERT_EQ(cudaEventRecord(event, stream), cudaSuccess);
  ASSERT_EQ(RawLaunch(Add, {1, 1, 0, stream}, sum, 2), cudaSuccess);
  ASSERT_EQ(cudaStreamSynchronize(other), cudaSuccess);
  EXPECT_EQ(*sum, 0);
  ASSERT_EQ(cudaStreamWaitEvent(other, event), cudaSuccess);
  ASSERT_EQ(cudaStreamSynchronize(other), cudaSuccess);
  EXPECT_EQ(*sum, 1);
  ASSERT_EQ(cudaStreamQuery(stream), cudaSuccess);
  EXPECT_EQ(*sum, 3);
}

TEST_F(EmulatedRuntimeTest, ACopyReadsPinnedMemoryLateAndPageableMemoryAtOnce) {
  const DeviceArray<int> data(2);
  int* pinned = PinnedZero();
  int pageable = 0;
  const int64_t before = CurrentCounters().synchronizations;
  ASSERT_EQ(
      cudaMemcpyAsync(data.data(), pinned, 4, cudaMemcpyHostToDevice, stream),
      cudaSuccess);
  EXPECT_EQ(CurrentCounters().synchronizations, before);
  ASSERT_EQ(cudaMemcpyAsync(data.data() + 1, &pageable, 4,
                            cudaMemcpyHostToDevice, stream),
            cudaSuccess);
  EXPECT_EQ(CurrentCounters().synchronizations, before + 1);
  *pinned = pageable = 9;
  EXPECT_THAT(data.Read(), ElementsAre(9, 0));
}

TEST_F(EmulatedRuntimeTest, CopiesAndFillsAreChecked) {
  const DeviceArray<char> data(std::vector<char>(5, '.'));
  char* device = data.data();
  char host[] = "abcdef";
  ASSERT_EQ(cudaMemcpy2DAsync(device, 3, host, 2, 2, 2, cudaMemcpyHostToDevice,
                              stream),
            cudaSuccess);
  ASSERT_EQ(cudaMemset2DAsync(device + 1, 3, '-', 1, 2, stream), cudaSuccess);
  EXPECT_THAT(data.Read(), ElementsAre('a', '-', '.', 'c', '-'));

  EXPECT_REFUSED(cudaMemcpy(device, host, 6, cudaMemcpyDefault),
                 cudaErrorInvalidValue, "outside their allocation");
  EXPECT_REFUSED(cudaMemcpy(device, host, 1, cudaMemcpyDeviceToHost),
                 cudaErrorInvalidMemcpyDirection, "does not match");
  EXPECT_REFUSED(cudaMemset2DAsync(device, 1, 0, 2, 2),
                 cudaErrorInvalidPitchValue, "pitch");
  EXPECT_REFUSED(cudaMemset(host, 0, 1), cudaErrorInvalidValue, "pageable");
  EXPECT_REFUSED(cudaMemset(nullptr, 0, 1), cudaErrorInvalidValue, "null");
}

TEST_F(EmulatedRuntimeTest, StreamsAndMemoryBelongToADevice) {
  const DeviceArray<int> data(1);
  ASSERT_EQ(cudaSetDevice(1), cudaSuccess);
  EXPECT_REFUSED(RawLaunch(Add, {1, 1, 0, stream}, data.data(), 1),
                 cudaErrorInvalidResourceHandle, "is on device 0");
  EXPECT_REFUSED(RawLaunch(Add, {1, 1}, data.data(), 1),
                 cudaErrorIllegalAddress, "nor on its device");
  EXPECT_REFUSED(cudaMemset(data.data(), 0, 4), cudaErrorInvalidValue,
                 "not on the stream's device");
  EXPECT_REFUSED(cudaSetDevice(3), cudaErrorInvalidDevice, "no device 3");
  ASSERT_EQ(cudaStreamDestroy(stream), cudaSuccess);
  EXPECT_REFUSED(cudaStreamQuery(stream), cudaErrorInvalidResourceHandle,
                 "no such stream");
}

TEST_F(EmulatedRuntimeTest, AGraphRepeatsItsCapturedArguments) {
  int* sum = PinnedZero();
  const cudaGraphExec_t graph = Capture(stream, [&] {
    EXPECT_EQ(RawLaunch(Add, {1, 1, 0, stream}, sum, 5), cudaSuccess);
  });
  for (int i = 0; i < 2; ++i)
    ASSERT_EQ(cudaGraphLaunch(graph, stream), cudaSuccess);
  ASSERT_EQ(cudaGraphExecDestroy(graph), cudaSuccess);
  ASSERT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
  EXPECT_EQ(*sum, 10);
  EXPECT_REFUSED(cudaGraphLaunch(graph, stream), cudaErrorInvalidResourceHandle,
                 "no such graph");

  const Counters counters = CurrentCounters();
  EXPECT_EQ(counters.allocations, 1);
  EXPECT_EQ(counters.kernel_launches, 1);
  EXPECT_EQ(counters.graph_launches, 2);
  EXPECT_EQ(counters.synchronizations, 1);
}

TEST_F(EmulatedRuntimeTest, ForbiddenCallsSpoilACapture) {
  const DeviceArray<int> data(1);
  void* memory = nullptr;
  int host = 0;
  cudaEvent_t event;
  ASSERT_EQ(cudaEventCreate(&event), cudaSuccess);
  ASSERT_EQ(cudaEventRecord(event, stream), cudaSuccess);
  constexpr cudaError_t kUnsupported = cudaErrorStreamCaptureUnsupported;
  const std::pair<std::function<cudaError_t()>, cudaError_t> calls[] = {
      {[&] { return cudaMalloc(&memory, 4); }, kUnsupported},
      {[&] { return cudaFree(data.data()); }, kUnsupported},
      {[&] { return cudaStreamSynchronize(stream); }, kUnsupported},
      {[&] { return cudaStreamQuery(stream); }, kUnsupported},
      {[&] { return cudaDeviceSynchronize(); }, kUnsupported},
      {[&] {
         return cudaMemcpyAsync(data.data(), &host, 4, cudaMemcpyDefault,
                                stream);
       },
       kUnsupported},
      {[&] { return cudaMemset(data.data(), 0, 4); },
       cudaErrorStreamCaptureImplicit},
      {[&] { return cudaStreamWaitEvent(stream, event); },
       cudaErrorStreamCaptureIsolation},
      {[&] {
         EXPECT_EQ(cudaEventRecord(event, stream), cudaSuccess);
         return cudaEventQuery(event);
       },
       cudaErrorCapturedEvent}};
  for (const auto& [call, error] : calls) {
    cudaGraph_t graph;
    ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal),
              cudaSuccess);
    EXPECT_REFUSED(call(), error, "not allowed during a capture");
    EXPECT_EQ(cudaStreamEndCapture(stream, &graph),
              cudaErrorStreamCaptureInvalidated);
  }
}

TEST_F(EmulatedRuntimeTest, OnlyAGlobalCaptureRestrictsOtherThreads) {
  for (const cudaStreamCaptureMode mode :
       {cudaStreamCaptureModeGlobal, cudaStreamCaptureModeThreadLocal}) {
    ASSERT_EQ(cudaStreamBeginCapture(stream, mode), cudaSuccess);
    std::thread([&] {
      void* memory = nullptr;
      cudaGraph_t graph;
      EXPECT_EQ(cudaMalloc(&memory, 4) == cudaSuccess,
                mode == cudaStreamCaptureModeThreadLocal);
      EXPECT_EQ(cudaStreamEndCapture(stream, &graph),
                cudaErrorStreamCaptureWrongThread);
    }).join();
  }
}

// C = 2 * transpose(A) * B + beta * C, where A is 3 x 2 in columns of 4.
class EmulatedCublasTest : public EmulatorTest {
 protected:
  struct Call {
    int n = 2;
    int lda = 4;
    int a_offset = 0;
    cudaDataType a_type = CUDA_R_16BF;
    cudaDataType c_type = CUDA_R_32F;
    float beta = 0;
  };

  void SetUp() override {
    EmulatorTest::SetUp();
    a.emplace(std::vector<__nv_bfloat16>{1, 2, 3, 99, 4, 5, 6});
    b.emplace(std::vector<__nv_bfloat16>{1, 0, -1, 2, 1, 0});
    c.emplace(4);
    ASSERT_EQ(cublasCreate(&handle), CUBLAS_STATUS_SUCCESS);
  }

  cublasStatus_t Multiply(const Call& call) {
    const float alpha = 2;
    return cublasGemmEx(handle, CUBLAS_OP_T, CUBLAS_OP_N, 2, call.n, 3, &alpha,
                        reinterpret_cast<char*>(a->data()) + call.a_offset,
                        call.a_type, call.lda, b->data(), CUDA_R_16BF, 3,
                        &call.beta, c->data(), call.c_type, 2,
                        CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  }

  std::optional<DeviceArray<__nv_bfloat16>> a;
  std::optional<DeviceArray<__nv_bfloat16>> b;
  std::optional<DeviceArray<float>> c;
  cublasHandle_t handle = nullptr;
};

TEST_F(EmulatedCublasTest, MultipliesColumnMajorMatrices) {
  ASSERT_EQ(Multiply({}), CUBLAS_STATUS_SUCCESS);
  EXPECT_THAT(c->Read(), ElementsAre(-4, -4, 8, 26));
  ASSERT_EQ(Multiply({.beta = 0.5}), CUBLAS_STATUS_SUCCESS);
  EXPECT_THAT(c->Read(), ElementsAre(-6, -6, 12, 39));
}

TEST_F(EmulatedCublasTest, RefusesWrongArguments) {
  EXPECT_REFUSED(Multiply({.n = -1}), CUBLAS_STATUS_INVALID_VALUE, "negative");
  EXPECT_REFUSED(Multiply({.lda = 2}), CUBLAS_STATUS_INVALID_VALUE,
                 "leading dimension of A");
  EXPECT_REFUSED(Multiply({.a_offset = 1}), CUBLAS_STATUS_INVALID_VALUE,
                 "misaligned");
  EXPECT_REFUSED(Multiply({.n = 3}), CUBLAS_STATUS_EXECUTION_FAILED,
                 "B does not lie within");
  EXPECT_REFUSED(Multiply({.a_type = CUDA_R_16F}), CUBLAS_STATUS_NOT_SUPPORTED,
                 "types");
  EXPECT_REFUSED(Multiply({.c_type = CUDA_R_16F}), CUBLAS_STATUS_NOT_SUPPORTED,
                 "types");
  EXPECT_REFUSED(cublasSetWorkspace(handle, c->data() + 1, 4),
                 CUBLAS_STATUS_INVALID_VALUE, "256");
  ASSERT_EQ(cublasSetWorkspace(handle, c->data(), 16), CUBLAS_STATUS_SUCCESS);
  EXPECT_REFUSED(Multiply({}), CUBLAS_STATUS_ALLOC_FAILED, "too small");
  ASSERT_EQ(cublasDestroy(handle), CUBLAS_STATUS_SUCCESS);
  EXPECT_REFUSED(Multiply({}), CUBLAS_STATUS_NOT_INITIALIZED, "no such handle");
}

TEST_F(EmulatedCublasTest, SettingTheStreamDropsTheWorkspace) {
  const DeviceArray<char> workspace(16 << 10);
  ASSERT_EQ(cublasSetWorkspace(handle, workspace.data(), 16 << 10),
            CUBLAS_STATUS_SUCCESS);
  const int64_t before = CurrentCounters().allocations;
  ASSERT_EQ(Multiply({}), CUBLAS_STATUS_SUCCESS);
  EXPECT_EQ(CurrentCounters().allocations, before);
  ASSERT_EQ(cublasSetStream(handle, stream), CUBLAS_STATUS_SUCCESS);
  ASSERT_EQ(Multiply({}), CUBLAS_STATUS_SUCCESS);
  EXPECT_EQ(CurrentCounters().allocations, before + 1);
}

}  // namespace
}  // namespace anyshard::emulator
