// The CUDA back end in exact mode, as the target of tests/kernels' suites.

#include "kernels/cuda/cuda_backend.h"
#include "tests/kernels/device.h"

namespace anyshard {
namespace {

// The setups differ in how much can be done at a time.
std::unique_ptr<Backend> Make(Target::Setup setup) {
  cuda::BackendOptions options = {
      .exact = true, .float32 = !setup.narrow, .staging_bytes = 1 << 20};
  if (setup.baseline) {
    options.step_tokens = options.context_tokens = 1;
    options.scratch_bytes = 0;
  } else if (setup.threads > 1) {
    options.context_tokens = 512;
  }
  return cuda::MakeBackend(options).value();
}

// BF16 has 8 significant bits.
Table NarrowingError(const Table& x, quant::WeightFormat format) {
  return x.Magnitudes(format == quant::WeightFormat::kF32 ? 0 : 0x1p-8);
}

}  // namespace

std::vector<Target> Targets() {
  return {{.name = "cuda", .make = Make, .narrowing_error = NarrowingError}};
}

}  // namespace anyshard
