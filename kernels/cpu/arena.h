#ifndef ANYSHARD_KERNELS_CPU_ARENA_H_
#define ANYSHARD_KERNELS_CPU_ARENA_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace anyshard::cpu {

// Hands out zeroed, cache-line aligned host memory on transparent huge pages.
// Buffers lie back to back, so that no huge page is half empty and weights are
// read in the order in which they were loaded. Memory is committed when first
// written. When a buffer goes, its pages return to the system and its addresses
// are used again. Buffers may outlive the arena, and go on any thread.
class Arena {
 public:
  Arena();

  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes);

 private:
  class Space;
  class Lease;

  std::shared_ptr<Space> space_;
};

// Commits the pages of some of an arena's memory now, without changing it. It
// does nothing before Linux 5.14.
void CommitPages(std::span<std::byte> memory);

}  // namespace anyshard::cpu

#endif  // ANYSHARD_KERNELS_CPU_ARENA_H_
