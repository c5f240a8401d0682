#ifndef ANYSHARD_KERNELS_CPU_CPU_LATENT_H_
#define ANYSHARD_KERNELS_CPU_CPU_LATENT_H_

#include <memory>

#include "kernels/cpu/kernel_set.h"
#include "kernels/cpu/thread_pool.h"

namespace anyshard::cpu {

// Latent attention and its indexer.
class Latent {
 public:
  Latent(const KernelSet& kernels, ThreadPool& pool);
  ~Latent();

  void Run(const ops::Store& args);
  void Run(const ops::Select& args);
  void Run(const ops::LatentAttention& args);

 private:
  struct State;

  const KernelSet& kernels_;
  ThreadPool& pool_;
  const std::unique_ptr<State> state_;
};

}  // namespace anyshard::cpu

#endif  // ANYSHARD_KERNELS_CPU_CPU_LATENT_H_
