#include "tools/cuda_emulator/grid.h"

#include <emulated_thread.h>

#include <algorithm>
#include <bit>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>

#include "tools/cuda_emulator/fiber.h"
#include "tools/cuda_emulator/red_zones.h"
#include "tools/cuda_emulator/shared_memory.h"

ANYSHARD_PER_THREAD uint3 threadIdx;
ANYSHARD_PER_THREAD uint3 blockIdx;
ANYSHARD_PER_THREAD uint3 blockDim;
ANYSHARD_PER_THREAD uint3 gridDim;

namespace anyshard::emulator {

ANYSHARD_PER_THREAD int current_lane;

namespace {

constexpr int kMaxWarps = kMaxBlockThreads / kWarpLanes;

struct Copy {
  uint4 data;
  void* to;
  int bytes;
  int group;
};

struct Thread {
  uint3 index;
  Fiber* fiber;  // None until it starts.
  std::vector<Copy> copies;
  int copy_groups;
};

struct Warp {
  // Sets of lanes.
  uint32_t live;
  uint32_t ready;
  uint32_t joining;
  // What each of the joining lanes waits for.
  struct Join {
    const WarpInstruction* instruction;
    uint32_t mask;
    int line;
    bool operator==(const Join&) const = default;
  } joins[kWarpLanes];
  void* operands[kWarpLanes];
};

uint3 Unflatten(uint64_t index, dim3 size) {
  return {static_cast<unsigned>(index % size.x),
          static_cast<unsigned>(index / size.x % size.y),
          static_cast<unsigned>(index / size.x / size.y)};
}

class Scheduler;
ANYSHARD_PER_THREAD Scheduler* scheduler = nullptr;

class Scheduler {
 public:
  GridResult Run(const Grid& grid, uint64_t seed) {
    grid_ = &grid;
    random_.seed(seed >> 33);
    result_ = {};
    thread_count_ = grid.threads.x * grid.threads.y * grid.threads.z;
    order_.resize((thread_count_ + kWarpLanes - 1) / kWarpLanes);
    std::iota(order_.begin(), order_.end(), 0);
    for (int i = 0; i < thread_count_; ++i)
      threads_[i].index = Unflatten(i, grid.threads);
    blockDim = {grid.threads.x, grid.threads.y, grid.threads.z};
    gridDim = {grid.blocks.x, grid.blocks.y, grid.blocks.z};
    shared_.StartKernel(grid.dynamic_shared_bytes, grid.shared_limit);

    const uint64_t blocks =
        uint64_t{grid.blocks.x} * grid.blocks.y * grid.blocks.z;
    uint64_t stride = random_() % blocks;
    while (std::gcd(stride, blocks) != 1) ++stride;
    uint64_t block = random_() % blocks;
    for (uint64_t i = 0; i < blocks && result_.error == cudaSuccess; ++i) {
      blockIdx = Unflatten(block, grid.blocks);
      RunBlock();
      block = (block + stride) % blocks;
    }
    if (result_.error != cudaSuccess) {
      // They stopped in the middle of the kernel.
      idle_.clear();
      fibers_.clear();
    }
    return result_;
  }

  [[noreturn]] void Fail(cudaError_t error, const char* reason) {
    char text[600];
    std::snprintf(text, sizeof(text), "block (%u, %u, %u), thread %d: %s",
                  blockIdx.x, blockIdx.y, blockIdx.z, current_, reason);
    result_ = {error, text};
    running_->SwitchTo(host_);
    __builtin_unreachable();
  }

  int Barrier(bool vote, const char* file, int line) {
    if (arrived_++ == 0) {
      barrier_file_ = file;
      barrier_line_ = line;
    } else if (line != barrier_line_ ||
               (file != barrier_file_ &&
                std::strcmp(file, barrier_file_) != 0)) {
      Fault(cudaErrorLaunchFailure,
            "divergent barrier: it is at %s:%d while others wait at %s:%d",
            file, line, barrier_file_, barrier_line_);
    }
    votes_ += vote;
    if (arrived_ == thread_count_) {
      last_votes_ = votes_;
      ReleaseBlock();
    }
    Yield();
    return last_votes_;
  }

  void Join(const WarpInstruction& instruction, uint32_t mask, void* operands,
            int line) {
    Warp& warp = warps_[current_ / kWarpLanes];
    const int lane = current_ % kWarpLanes;
    if ((mask >> lane & 1) == 0) {
      Fault(cudaErrorLaunchFailure,
            "the mask 0x%08x of its %s leaves out its own lane", mask,
            instruction.name);
    }
    warp.joins[lane] = {&instruction, mask, line};
    warp.operands[lane] = operands;
    warp.joining |= 1u << lane;
    TryToExecute(warp, lane);
    Yield();
  }

  Thread& thread() { return threads_[current_]; }
  SharedMemory& shared() { return shared_; }

 private:
  void RunBlock() {
    shared_.StartBlock();
    for (int i = 0; i < thread_count_; ++i) {
      threads_[i].fiber = nullptr;
      threads_[i].copies.clear();
      threads_[i].copy_groups = 0;
    }
    for (const int w : order_) {
      warps_[w].live =
          kWholeWarp >> std::max(0, (w + 1) * kWarpLanes - thread_count_);
      warps_[w].joining = 0;
    }
    live_ = thread_count_;
    ReleaseBlock();
    running_ = &host_;
    Yield();
  }

  // Makes every thread ready, in a new order.
  void ReleaseBlock() {
    arrived_ = 0;
    votes_ = 0;
    for (const int w : order_) warps_[w].ready = warps_[w].live;
    std::shuffle(order_.begin(), order_.end(), random_);
    turn_ = 0;
    ShuffleLanes();
  }

  void ShuffleLanes() {
    const uint32_t bits = random_() >> 8;
    first_lane_ = static_cast<int>(bits % kWarpLanes);
    descending_ = (bits / kWarpLanes) % 2 == 1;
  }

  // A mask may name lanes that have returned.
  void TryToExecute(Warp& warp, int lane) {
    const Warp::Join& join = warp.joins[lane];
    const uint32_t lanes = join.mask & warp.live;
    if ((lanes & ~warp.joining) != 0) return;
    for (uint32_t rest = lanes; rest != 0; rest &= rest - 1) {
      // That lane may yet come here, after an instruction with other lanes.
      if (warp.joins[std::countr_zero(rest)] != join) return;
    }
    if (join.instruction->aligned && lanes != kWholeWarp) {
      Fault(cudaErrorLaunchFailure,
            "%s needs a whole warp, but has lanes 0x%08x",
            join.instruction->name, lanes);
    }
    join.instruction->execute(warp.operands, lanes);
    warp.joining &= ~lanes;
    warp.ready |= lanes;
    ShuffleLanes();
  }

  // Makes the next ready thread the current one.
  Thread& Advance() {
    // Only a barrier can wake a warp that has had its turn.
    while (warps_[order_[turn_]].ready == 0) {
      if (++turn_ == order_.size()) ReportDeadlock();
    }
    Warp& warp = warps_[order_[turn_]];
    const uint32_t rotated = std::rotr(warp.ready, first_lane_);
    const int lane =
        (first_lane_ + (descending_ ? 31 - std::countl_zero(rotated)
                                    : std::countr_zero(rotated))) %
        kWarpLanes;
    warp.ready &= ~(1u << lane);
    current_ = order_[turn_] * kWarpLanes + lane;
    threadIdx = thread().index;
    current_lane = lane;
    return thread();
  }

  [[noreturn]] void ReportDeadlock() {
    for (const int w : order_) {
      const Warp& warp = warps_[w];
      if (warp.joining == 0) continue;
      const int lane = std::countr_zero(warp.joining);
      current_ = w * kWarpLanes + lane;
      Fault(cudaErrorLaunchFailure,
            "not every lane in the mask 0x%08x of its %s comes to it with that "
            "mask",
            warp.joins[lane].mask, warp.joins[lane].instruction->name);
    }
    Fault(cudaErrorLaunchFailure,
          "divergent barrier: only %d of %d threads come to %s:%d", arrived_,
          thread_count_, barrier_file_, barrier_line_);
  }

  void Yield() {
    Thread& next = Advance();
    if (next.fiber == nullptr) {
      if (idle_.empty()) {
        fibers_.push_back(
            std::make_unique<Fiber>([] { scheduler->RunThreads(); }));
        idle_.push_back(fibers_.back().get());
      }
      next.fiber = idle_.back();
      idle_.pop_back();
    }
    SwitchTo(*next.fiber);
  }

  void SwitchTo(Fiber& next) {
    Fiber& self = *running_;
    running_ = &next;
    if (&self != &next) self.SwitchTo(next);
  }

  // A fiber goes on to threads that have not started, so a kernel that never
  // waits runs on one stack without a switch.
  [[noreturn]] void RunThreads() {
    while (true) {
      grid_->run(grid_->closure.data());
      Warp& warp = warps_[current_ / kWarpLanes];
      warp.live &= ~(1u << current_ % kWarpLanes);
      for (uint32_t rest = warp.joining; rest != 0;
           rest &= (rest - 1) & warp.joining)
        TryToExecute(warp, std::countr_zero(rest));

      Fiber* next = --live_ == 0 ? &host_ : Advance().fiber;
      if (next == nullptr) {
        thread().fiber = running_;
      } else {
        idle_.push_back(running_);
        SwitchTo(*next);
      }
    }
  }

  const Grid* grid_ = nullptr;
  std::minstd_rand random_;
  GridResult result_;
  SharedMemory shared_;

  Fiber host_;
  std::vector<std::unique_ptr<Fiber>> fibers_;
  std::vector<Fiber*> idle_;
  Fiber* running_ = nullptr;

  Thread threads_[kMaxBlockThreads];
  Warp warps_[kMaxWarps];
  int thread_count_ = 0;
  int live_ = 0;
  int current_ = 0;

  std::vector<int> order_;  // Of warps.
  size_t turn_ = 0;
  int first_lane_ = 0;
  bool descending_ = false;

  const char* barrier_file_ = nullptr;
  int barrier_line_ = 0;
  int arrived_ = 0;
  int votes_ = 0;
  int last_votes_ = 0;
};

void RequireSpace(bool shared, const char* instruction, const void* address,
                  size_t bytes) {
  if (scheduler->shared().Contains(address) != shared) {
    Fault(cudaErrorInvalidAddressSpace, "%s needs %s memory at %p", instruction,
          shared ? "shared" : "global", address);
  }
  if ((reinterpret_cast<uintptr_t>(address) & (bytes - 1)) != 0) {
    Fault(cudaErrorMisalignedAddress,
          "%s needs an address aligned to %zu bytes, not %p", instruction,
          bytes, address);
  }
}

}  // namespace

GridResult RunGrid(const Grid& grid, uint64_t seed) {
  static thread_local const auto own = std::make_unique<Scheduler>();
  scheduler = own.get();
  // The multiplier sends consecutive seeds far apart.
  return own->Run(grid, seed * 0x9e3779b97f4a7c15);
}

void Fault(cudaError_t error, const char* format, ...) {
  char reason[500];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(reason, sizeof(reason), format, arguments);
  va_end(arguments);
  scheduler->Fail(error, reason);
}

int Barrier(bool vote, const char* file, int line) {
  return scheduler->Barrier(vote, file, line);
}

void JoinWarp(const WarpInstruction& instruction, uint32_t mask, void* operands,
              int line) {
  scheduler->Join(instruction, mask, operands, line);
}

void* DynamicSharedMemory() { return scheduler->shared().dynamic(); }

void* StaticSharedMemory(const void* key, size_t bytes, size_t alignment) {
  return scheduler->shared().Variable(key, bytes, alignment);
}

void RequireShared(const char* instruction, const void* address, size_t bytes) {
  RequireSpace(true, instruction, address, bytes);
}

void RequireGlobal(const char* instruction, const void* address, size_t bytes) {
  RequireSpace(false, instruction, address, bytes);
}

void StartCopy(void* shared, const uint4& data, int bytes) {
  FillWithGarbage(shared, bytes);
  Thread& thread = scheduler->thread();
  thread.copies.push_back({data, shared, bytes, thread.copy_groups});
}

void CommitCopyGroup() { ++scheduler->thread().copy_groups; }

void WaitForCopyGroups(int pending) {
  Thread& thread = scheduler->thread();
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() &&
         copy->group < thread.copy_groups - pending;
       ++copy) {
    for (int i = 0; i < copy->bytes; i += 4)
      std::memcpy(static_cast<char*>(copy->to) + i,
                  reinterpret_cast<char*>(&copy->data) + i, 4);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

}  // namespace anyshard::emulator
