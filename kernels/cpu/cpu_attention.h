#ifndef ANYSHARD_KERNELS_CPU_CPU_ATTENTION_H_
#define ANYSHARD_KERNELS_CPU_CPU_ATTENTION_H_

#include <cstdint>
#include <vector>

#include "kernels/cpu/kernel_set.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/thread_pool.h"

namespace anyshard::cpu {

// Shares paged attention among threads. Each segment of positions is computed
// from scratch and merged in ascending order, so it makes no difference which
// thread takes it, or with which other rows.
class PagedAttention {
 public:
  PagedAttention(const KernelSet& kernels, ThreadPool& pool)
      : kernels_(kernels), pool_(pool), gathered_(pool.threads()) {}

  void Run(const ops::RopeAndCache& args);
  void Run(const ops::Attention& args);

 private:
  // Rows of one chunk that share a KV head.
  struct Item {
    int64_t head;
    int64_t chunk;
    Range rows;  // Of the chunk's (token, query head) pairs for this KV head.
    Range positions;  // That any of them sees.

    Range segments() const {
      return {positions.begin / kSegmentTokens,
              CeilDiv(positions.end, kSegmentTokens)};
    }
  };
  class Job;

  void ListItems(const ops::Attention& args, int64_t rows_in_item);
  // Each thread takes whole items.
  void RunByItem(const ops::Attention& args);
  // For items of one tile that are too few for the threads, as in decoding.
  void RunBySegment(const ops::Attention& args, int64_t most_segments);

  const KernelSet& kernels_;
  ThreadPool& pool_;
  std::vector<Scratch> gathered_;  // For each thread.
  std::vector<Item> items_;
  std::vector<SegmentResult> results_;
};

}  // namespace anyshard::cpu

#endif  // ANYSHARD_KERNELS_CPU_CPU_ATTENTION_H_
