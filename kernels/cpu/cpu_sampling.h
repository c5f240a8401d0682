#ifndef ANYSHARD_KERNELS_CPU_CPU_SAMPLING_H_
#define ANYSHARD_KERNELS_CPU_CPU_SAMPLING_H_

#include "kernels/cpu/kernel_set.h"
#include "kernels/cpu/thread_pool.h"

namespace anyshard::cpu {

class Sampling {
 public:
  Sampling(const KernelSet& kernels, ThreadPool& pool)
      : kernels_(kernels), pool_(pool) {}

  void Run(const ops::Adjust& args);
  void Run(const ops::FindLists& args);
  void Run(const ops::MergeLists& args);
  void Run(const ops::TallyUp& args);
  void Run(const ops::StartFilters& args);
  void Run(const ops::FillHistograms& args);
  void Run(const ops::ChooseDigits& args);
  void Run(const ops::FindCandidates& args);
  void Run(const ops::PickTokens& args);

 private:
  const KernelSet& kernels_;
  ThreadPool& pool_;
};

}  // namespace anyshard::cpu

#endif  // ANYSHARD_KERNELS_CPU_CPU_SAMPLING_H_
