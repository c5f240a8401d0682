// Measures what this machine's memory and vector units can do at best, and
// prints it as JSON:
//
//   machine_limits THREADS
//
// A multiply-add counts as two operations.

#include <sys/mman.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <limits>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace {

constexpr int kPasses = 4;
constexpr int64_t kTurns = 4'000'000;
// Independent sums in each turn of a loop, enough to hide any latency.
constexpr int kSums = 12;

// The shortest time in which all `threads` did `work`, each given its index.
double BestSeconds(int threads, const std::function<void(int)>& work) {
  std::vector<std::chrono::steady_clock::time_point> marks;
  marks.reserve(kPasses + 1);
  std::barrier between(threads, [&]() noexcept {
    marks.push_back(std::chrono::steady_clock::now());
  });
  std::vector<std::thread> team;
  for (int index = 0; index < threads; ++index) {
    team.emplace_back([&, index] {
      between.arrive_and_wait();
      for (int pass = 0; pass < kPasses; ++pass) {
        work(index);
        between.arrive_and_wait();
      }
    });
  }
  for (std::thread& thread : team) thread.join();
  std::chrono::duration<double> best = marks.back() - marks.front();
  for (int pass = 0; pass < kPasses; ++pass)
    best = std::min<decltype(best)>(best, marks[pass + 1] - marks[pass]);
  return best.count();
}

// Brings in every cache line, by walking `kStreams` parts side by side.
template <int kStreams>
void Read(const volatile char* data, size_t bytes) {
  constexpr size_t kLine = 64;
  const size_t part = bytes / kStreams;
  for (size_t at = 0; at < part; at += kLine) {
#pragma GCC unroll 8
    for (int stream = 0; stream < kStreams; ++stream) {
      [[maybe_unused]] const char byte = data[stream * part + at];
    }
  }
}

// Zero if there is not enough memory.
double ReadBytesPerSecond(int threads) {
  // Together far more than any cache holds.
  const size_t share = static_cast<size_t>(std::max(64, 1024 / threads)) << 20;
  const size_t bytes = share * threads;
  void* const memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return 0;
  madvise(memory, bytes, MADV_HUGEPAGE);
  char* const data = static_cast<char*>(memory);
  // Written by many threads, so that the pages spread over the NUMA nodes.
  BestSeconds(threads, [&](int index) {
    for (size_t at = 0; at < share; at += 4096) data[index * share + at] = 1;
  });
  double best = std::numeric_limits<double>::infinity();
  // Prefetchers differ in how many streams they need.
  for (const auto read : {Read<1>, Read<2>, Read<4>, Read<8>}) {
    best = std::min(best, BestSeconds(threads, [&](int index) {
                      read(data + index * share, share);
                    }));
  }
  munmap(memory, bytes);
  return static_cast<double>(bytes) / best;
}

// A loop of nothing but multiply-adds on registers.
struct Loop {
  const char* instructions;
  int products;  // For each sum in each turn.
  void (*run)(int64_t turns);
};

struct Loops {
  Loop f32;
  Loop int8;  // Bytes by bytes, summed in 32 bits.
  Loop int4;  // The same, or in 16 bits, which only small weights allow.
};

// The loops are in assembly so that no compiler flag matters and nothing is
// optimized away. STEP adds to the register with the number \i. Its inputs are
// registers 14 and 15, and 13 is spare.
#define EACH_SUM(STEP) ".irp i,0,1,2,3,4,5,6,7,8,9,10,11\n" STEP "\n.endr\n"

#if defined(__x86_64__)

#define LOOP(STEP)                                                            \
  [](int64_t turns) {                                                         \
    asm volatile("vzeroall\n1:\n" EACH_SUM(STEP) "dec %0\njnz 1b\nvzeroupper" \
                 : "+r"(turns)                                                \
                 :                                                            \
                 : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5",      \
                   "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", \
                   "xmm13", "xmm14", "xmm15");                                \
  }
// R is "%%ymm" or "%%zmm".
#define FMA(R) "vfmadd231ps " R "14," R "15," R "\\i"
#define VNNI(R) "vpdpbusd " R "14," R "15," R "\\i"
#define PAIRS(R) "vpmaddubsw " R "14," R "15," R "13\n"
#define SUM_16(R) PAIRS(R) "vpaddw " R "13," R "\\i," R "\\i"
#define SUM_32(R) \
  PAIRS(R)        \
  "vpmaddwd " R "14," R "13," R "13\nvpaddd " R "13," R "\\i," R "\\i"

bool HasAvxVnni() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 &&
         (eax & (1U << 4)) != 0;
}

// Those of the widest instructions that this CPU has, or none.
Loops ChooseLoops() {
  if (__builtin_cpu_supports("avx512bw")) {
    const Loop f32 = {"AVX-512", 16, LOOP(FMA("%%zmm"))};
    const Loop vnni = {"AVX-512 VNNI", 64, LOOP(VNNI("%%zmm"))};
    if (__builtin_cpu_supports("avx512vnni")) return {f32, vnni, vnni};
    return {f32,
            {"AVX-512", 64, LOOP(SUM_32("%%zmm"))},
            {"AVX-512", 64, LOOP(SUM_16("%%zmm"))}};
  }
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
    return {};
  const Loop f32 = {"AVX2", 8, LOOP(FMA("%%ymm"))};
  const Loop vnni = {"AVX-VNNI", 32, LOOP("%{vex%} " VNNI("%%ymm"))};
  if (HasAvxVnni()) return {f32, vnni, vnni};
  return {f32,
          {"AVX2", 32, LOOP(SUM_32("%%ymm"))},
          {"AVX2", 32, LOOP(SUM_16("%%ymm"))}};
}

#elif defined(__aarch64__)

#define PROLOGUE ".arch armv8.2-a+dotprod\nmovi v14.4s,0\nmovi v15.4s,0\n"
#define CLEAR_SUMS EACH_SUM("movi v\\i\\().4s,0")
#define REPEAT(STEP) "1:\n" EACH_SUM(STEP) "subs %0,%0,1\nb.ne 1b"
#define LOOP(STEP)                                                             \
  [](int64_t turns) {                                                          \
    asm volatile(PROLOGUE CLEAR_SUMS REPEAT(STEP)                              \
                 : "+r"(turns)                                                 \
                 :                                                             \
                 : "cc", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", \
                   "v9", "v10", "v11", "v13", "v14", "v15");                   \
  }

Loops ChooseLoops() {
  const Loop f32 = {"NEON", 4, LOOP("fmla v\\i\\().4s,v14.4s,v15.4s")};
  const Loop dot = {"NEON dot product", 16,
                    LOOP("sdot v\\i\\().4s,v14.16b,v15.16b")};
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) return {f32, dot, dot};
  return {f32,
          {"NEON", 16,
           LOOP("smull v13.8h,v14.8b,v15.8b\nsmlal2 v13.8h,v14.16b,v15.16b\n"
                "sadalp v\\i\\().4s,v13.8h")},
          {"NEON", 8, LOOP("smlal v\\i\\().8h,v14.8b,v15.8b")}};
}

#else

Loops ChooseLoops() { return {}; }

#endif

double OperationsPerSecond(const Loop& loop, int threads) {
  return 2.0 * loop.products * kSums * kTurns * threads /
         BestSeconds(threads, [&](int) { loop.run(kTurns); });
}

}  // namespace

int main(int argc, char** argv) {
  char* end = nullptr;
  const int64_t count = argc == 2 ? std::strtol(argv[1], &end, 10) : 0;
  if (count < 1 || count > 4096 || *end != '\0') {
    std::fputs("usage: machine_limits THREADS (1 to 4096)\n", stderr);
    return 2;
  }
  const int threads = static_cast<int>(count);
  const Loops loops = ChooseLoops();
  if (loops.f32.run == nullptr) {
    std::fputs("machine_limits needs AVX2 with FMA, or 64-bit Arm\n", stderr);
    return 1;
  }
  const double bandwidth = ReadBytesPerSecond(threads);
  if (bandwidth == 0) {
    std::fputs("machine_limits needs 1 GiB, or 64 MiB a thread\n", stderr);
    return 1;
  }
  std::printf(
      "{\"instructions\": \"%s\", \"read_bytes_per_s\": %.4g, "
      "\"f32_ops_per_s\": %.4g, \"int8_ops_per_s\": %.4g, "
      "\"int4_ops_per_s\": %.4g}\n",
      loops.int8.instructions, bandwidth,
      OperationsPerSecond(loops.f32, threads),
      OperationsPerSecond(loops.int8, threads),
      OperationsPerSecond(loops.int4, threads));
  return 0;
}
