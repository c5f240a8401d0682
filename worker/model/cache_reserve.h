#ifndef ANYSHARD_WORKER_MODEL_CACHE_RESERVE_H_
#define ANYSHARD_WORKER_MODEL_CACHE_RESERVE_H_

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/backend.h"
#include "worker/model/shard_plan.h"
#include "worker/model/step.h"
#include "worker/weights/loader.h"

namespace anyshard::runner {

// A KV cache in host memory is committed only as it fills, and on a virtual
// machine that can take a tenth of a prefill. The scheduler starts on unused
// pages in rising order, so this commits the next few before a step needs them.
class CacheReserve {
 public:
  // Beyond the highest page that any step has named.
  static constexpr int64_t kPages = 64;

  // Commits the first pages. Borrows `backend`, and the caches of `blocks`.
  CacheReserve(Backend& backend, const Capacity& capacity,
               std::span<const loader::LoadedBlock> blocks);

  // For a step that fits the plan.
  void NoteUse(const Step& step);

  // Fills the reserve of one block's cache. False if all were full.
  bool Refill();

 private:
  struct Cache {
    CacheView pages;
    int64_t group;
    int64_t committed = 0;  // The pages before this one.
  };

  Backend& backend_;
  std::vector<Cache> caches_;
  std::vector<int64_t> used_;  // By group: the pages before this one.
};

}  // namespace anyshard::runner

#endif  // ANYSHARD_WORKER_MODEL_CACHE_RESERVE_H_
