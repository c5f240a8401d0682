// Shows that each mistake in a kernel is caught.

#include <cstdlib>
#include <set>

#include "kernels/cuda/intrinsics.cuh"
#include "tests/tools/cuda_emulator/fixture.h"
#include "tools/cuda_emulator/red_zones.h"

namespace anyshard::emulator {
namespace {

using cuda::DynamicShared;
using cuda::StaticShared;
using testing::Each;
using testing::ElementsAre;
using Kernel = void (*)(int* data);

constexpr int kGarbage = 0x7fff7fff;
constexpr int kWords = 65;  // Of global and of shared memory.

// Runs `kernel` on a new device, and leaves its zeroed argument in `result`.
cudaError_t Execute(Kernel kernel, dim3 blocks = 1, dim3 threads = 64,
                    std::vector<int>* result = nullptr, uint64_t seed = 1) {
  Configure({.seed = seed});
  const DeviceArray<int> data{std::vector<int>(kWords)};
  cudaError_t error =
      RawLaunch(kernel, {blocks, threads, kWords * sizeof(int)}, data.data());
  if (error == cudaSuccess) error = cudaDeviceSynchronize();
  if (error == cudaSuccess && result != nullptr) *result = data.Read();
  return error;
}

// The values that data[0] takes under several seeds.
std::set<int> Outcomes(Kernel kernel, dim3 blocks = 1, dim3 threads = 64) {
  std::set<int> outcomes;
  for (uint64_t seed = 1; seed <= 16; ++seed) {
    std::vector<int> result(1);
    EXPECT_EQ(Execute(kernel, blocks, threads, &result, seed), cudaSuccess);
    outcomes.insert(result[0]);
  }
  return outcomes;
}

void ExpectFault(const char* reason, Kernel kernel,
                 cudaError_t error = cudaErrorLaunchFailure) {
  EXPECT_REFUSED(Execute(kernel), error, reason);
}

void Multiply(int line) {
  float d[4] = {};
  cuda::Mma<__half>(d, {0, 0, 0, 0}, 0, 0, line);
}

TEST(EmulatedKernelTest, RunsEveryThreadOfEveryBlockOnce) {
  std::vector<int> counts;
  const Kernel count = [](int* data) {
    const unsigned block =
        (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const unsigned thread =
        (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    __syncthreads();
    atomicAdd(data + thread, 1 << block);
  };
  ASSERT_EQ(Execute(count, {2, 3, 2}, {5, 1, 13}, &counts), cudaSuccess);
  EXPECT_THAT(counts, Each(0xfff));
  EXPECT_THAT(
      Outcomes([](int* data) { *data = __syncthreads_count(1); }, 1, 1024),
      ElementsAre(1024));
}

template <int kWriter, bool kSynchronized>
void HandOver(int* data) {
  if (threadIdx.x == kWriter) StaticShared<int>() = 7;
  if (kSynchronized) __syncthreads();
  if (threadIdx.x == 0) *data = StaticShared<int>();
}

TEST(EmulatedKernelTest, AMissingBarrierGivesGarbage) {
  EXPECT_THAT(Outcomes(HandOver<40, true>), ElementsAre(7));
  EXPECT_THAT(Outcomes(HandOver<40, false>), ElementsAre(7, kGarbage));
  EXPECT_THAT(Outcomes(HandOver<1, false>), ElementsAre(7, kGarbage));
}

TEST(EmulatedKernelTest, BlocksRunInAnyOrderAndShareNothing) {
  EXPECT_THAT(Outcomes([](int* data) { *data = blockIdx.x; }, 3, 1),
              ElementsAre(0, 1, 2));
  const Kernel inherit = [](int* data) {
    *data = std::exchange(*DynamicShared<int>(), 1);
  };
  EXPECT_THAT(Outcomes(inherit, 2, 1), ElementsAre(kGarbage));
}

template <bool kCommitted, int kPending>
void CopyAndRead(int* data) {
  data[1] = 7;
  *DynamicShared<int>() = 3;
  cuda::CopyAsync<4>(DynamicShared<int>(), data + 1);
  if (kCommitted) cuda::CommitCopies();
  cuda::WaitForCopies<kPending>();
  *data = *DynamicShared<int>();
}

TEST(EmulatedKernelTest, ACopyArrivesOnlyWithItsWait) {
  EXPECT_THAT(Outcomes(CopyAndRead<true, 0>, 1, 1), ElementsAre(7));
  EXPECT_THAT(Outcomes(CopyAndRead<true, 1>, 1, 1), ElementsAre(kGarbage));
  EXPECT_THAT(Outcomes(CopyAndRead<false, 0>, 1, 1), ElementsAre(kGarbage));
}

TEST(EmulatedKernelTest, CatchesDivergentBarriers) {
  ExpectFault("only 40 of 64 threads", [](int*) {
    if (threadIdx.x < 40) __syncthreads();
  });
  ExpectFault("while others wait", [](int*) {
    if (threadIdx.x < 32) __syncthreads();
    if (threadIdx.x >= 32) __syncthreads();
  });
}

TEST(EmulatedKernelTest, CatchesWrongMasks) {
  ExpectFault("leaves out its own lane", [](int*) { __syncwarp(0xffff); });
  ExpectFault("not every lane in the mask", [](int*) {
    if (threadIdx.x < 16) __shfl_sync(kWholeWarp, 1, 0);
    __syncthreads();
  });
  ExpectFault("shuffles from lane 16", [](int*) {
    if (threadIdx.x < 16) __shfl_down_sync(0xffff, 1, 1);
  });
  ExpectFault("width 12", [](int*) { __shfl_sync(kWholeWarp, 1, 0, 12); });
}

TEST(EmulatedKernelTest, AMaskMayNameLanesThatReturned) {
  const Kernel vote = [](int* data) {
    if (threadIdx.x < 5) *data = __ballot_sync(kWholeWarp, 1);
  };
  EXPECT_THAT(Outcomes(vote), ElementsAre(0b11111));
}

TEST(EmulatedKernelTest, TensorInstructionsNeedAConvergedWarp) {
  EXPECT_EQ(Execute([](int*) { Multiply(1); }), cudaSuccess);
  ExpectFault("needs a whole warp", [](int*) {
    if (threadIdx.x < 31) Multiply(1);
  });
  ExpectFault("not every lane", [](int*) { Multiply(threadIdx.x % 2); });
}

TEST(EmulatedKernelTest, CatchesBadAddressesOfInstructions) {
  static uint32_t out[4];
  ExpectFault(
      "aligned to 16",
      [](int*) { cuda::LoadMatrices(out, DynamicShared<int>() + 2); },
      cudaErrorMisalignedAddress);
  ExpectFault(
      "needs shared", [](int* data) { cuda::LoadMatrices(out, data); },
      cudaErrorInvalidAddressSpace);
  ExpectFault(
      "aligned to 16",
      [](int* data) { cuda::CopyAsync(DynamicShared<int>(), data + 1); },
      cudaErrorMisalignedAddress);
  ExpectFault(
      "needs global", [](int*) { cuda::LoadStreaming(DynamicShared<uint4>()); },
      cudaErrorInvalidAddressSpace);
}

TEST(EmulatedKernelTest, AFaultIsSticky) {
  ExpectFault("trapped", [](int*) { __trap(); });
  void* memory = nullptr;
  EXPECT_EQ(cudaGetLastError(), cudaErrorLaunchFailure);
  EXPECT_EQ(cudaMalloc(&memory, 4), cudaErrorLaunchFailure);
}

TEST(EmulatedKernelTest, RefusesLaunchesBeyondTheLimits) {
  const Kernel idle = [](int*) {};
  for (const auto& [blocks, threads] : {std::pair<dim3, dim3>(0, 1),
                                        {1, 0},
                                        {1, 1025},
                                        {1, {32, 33}},
                                        {1, {1, 1, 65}},
                                        {{1, 65536}, 1}})
    EXPECT_REFUSED(Execute(idle, blocks, threads),
                   cudaErrorInvalidConfiguration, "no GPU runs");

  int host = 0;
  EXPECT_REFUSED(RawLaunch(idle, {1, 1}, &host), cudaErrorIllegalAddress,
                 "neither pinned nor on its device");
  EXPECT_REFUSED(RawLaunch(idle, {1, 1, 49 << 10}, nullptr),
                 cudaErrorInvalidValue, "shared memory");
  constexpr cudaFuncAttribute kLimit =
      cudaFuncAttributeMaxDynamicSharedMemorySize;
  EXPECT_REFUSED(cudaFuncSetAttribute(idle, kLimit, 100 << 10),
                 cudaErrorInvalidValue, "sm_86");
  ASSERT_EQ(cudaFuncSetAttribute(idle, kLimit, 99 << 10), cudaSuccess);
  EXPECT_EQ(RawLaunch(idle, {1, 1, 99 << 10}, nullptr), cudaSuccess);
  ExpectFault("too much", [](int*) { StaticShared<char[48 << 10]>(); });
}

class EmulatedKernelDeathTest : public testing::Test {
 protected:
  void SetUp() override {
    if (__asan_poison_memory_region == nullptr)
      GTEST_SKIP() << "needs AddressSanitizer";
    // Each child starts afresh, and reports to its standard error.
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    setenv("ASAN_OPTIONS", "symbolize=0", 1);
    setenv("UBSAN_OPTIONS", "symbolize=0", 1);
  }

  static void Run(Kernel kernel) { static_cast<void>(Execute(kernel)); }
};

TEST_F(EmulatedKernelDeathTest, MemoryHasRedZones) {
  EXPECT_DEATH(Run([](int* data) { data[kWords] = 1; }), "use-after-poison");
  EXPECT_DEATH(Run([](int* data) { data[-1] = 1; }), "use-after-poison");
  EXPECT_DEATH(Run([](int* data) { data[10'000] = 1; }), "SEGV");
  EXPECT_DEATH(Run([](int*) { DynamicShared<int>()[kWords] = 1; }),
               "use-after-poison");
  EXPECT_DEATH(Run([](int*) { (&StaticShared<int>())[1] = 1; }),
               "use-after-poison");
}

TEST_F(EmulatedKernelDeathTest, RegisterArraysHaveBoundsAcrossASwitch) {
  const Kernel overflow = [](int* data) {
    volatile int registers[4] = {};
    __syncthreads();
    *data = registers[4 + data[1]];
  };
  EXPECT_DEATH(Run(overflow), "stack-buffer-overflow|out of bounds");
}

TEST_F(EmulatedKernelDeathTest, VectorsMustBeAligned) {
  const Kernel load = [](int* data) {
    *reinterpret_cast<int4*>(data) = *reinterpret_cast<int4*>(data + 6);
  };
  const Kernel store = [](int* data) {
    *reinterpret_cast<float2*>(data + 1) = make_float2(1, 2);
  };
  EXPECT_DEATH(Run(load), "misaligned address");
  EXPECT_DEATH(Run(store), "misaligned address");
}

TEST_F(EmulatedKernelDeathTest, TheHostCannotTouchDeviceMemory) {
  const auto peek = [] {
    const DeviceArray<int> data(std::vector<int>{1});
    std::exit(*static_cast<volatile int*>(data.data()) - 1);
  };
  EXPECT_DEATH(peek(), "SEGV");
  setenv("ANYSHARD_EMULATOR_NO_PROTECTION_KEYS", "1", 1);
  EXPECT_DEATH(peek(), "SEGV");
  EXPECT_EXIT(std::exit(Execute([](int* data) { *data = 1; })),
              testing::ExitedWithCode(0), "");
  unsetenv("ANYSHARD_EMULATOR_NO_PROTECTION_KEYS");
}

}  // namespace
}  // namespace anyshard::emulator
