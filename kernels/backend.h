#ifndef ANYSHARD_KERNELS_BACKEND_H_
#define ANYSHARD_KERNELS_BACKEND_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/model/router.h"
#include "kernels/latent.h"
#include "kernels/matrix.h"
#include "kernels/operands.h"
#include "kernels/recurrent.h"
#include "kernels/sampling.h"
#include "kernels/view.h"

namespace anyshard {

// Device memory, freed on destruction.
class Buffer {
 public:
  virtual ~Buffer() = default;
  virtual void* address() const = 0;
};

// The arithmetic of one device.
//
// Operations are queued and run in order; they may still be running when a call
// returns. One thread makes all calls. Views are F32 with a row for each token
// unless said otherwise, and may have no rows or no columns.
//
// The bits of a token's results depend on that token's inputs alone: not on
// the other rows of a call, on the number of threads, or on which other
// outputs or heads this rank computes.
class Backend {
 public:
  virtual ~Backend() = default;

  // For people, such as "cpu, avx2, 4 threads".
  virtual std::string Describe() const = 0;

  // Zeroed. Host memory is committed as it is first written.
  virtual absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes) = 0;
  // Reads and repacks a matrix a strip at a time. Returns when it is loaded.
  virtual absl::StatusOr<std::unique_ptr<Matrix>> Load(
      const MatrixSource& source) = 0;
  virtual absl::StatusOr<std::shared_ptr<const InputTransform>> LoadTransform(
      const TransformSource& source) = 0;
  // Borrows `matrices`, of which a null one has no rows. No product with the
  // set may have more than `choices` for a token.
  virtual absl::StatusOr<std::unique_ptr<MatrixSet>> MakeSet(
      std::span<const Matrix* const> matrices, int64_t choices) = 0;

  // Host memory is dense. Upload has finished with it on return; Download has
  // filled it only after the next Synchronize.
  virtual void Upload(const void* host, View to) = 0;
  virtual void Download(View from, void* host) = 0;
  virtual void Zero(View dense) = 0;
  // Between views of one type and shape that do not overlap.
  virtual void Copy(View from, View to) = 0;
  // Waits for all queued work, and reports the first failure in it.
  virtual absl::Status Synchronize() = 0;

  // Queues the operations and collectives that `queue` does. It must make the
  // same calls whenever `key` is the same, and neither upload, download nor
  // synchronize, for a back end may capture them once and replay them.
  virtual absl::Status Repeat(uint64_t /*key*/,
                              absl::FunctionRef<absl::Status()> queue) {
    return queue();
  }
  // Drops the graphs, as is needed before anything that they use is freed.
  virtual void ForgetRepeats() {}

  // Gives each token its row of `table`, which holds the ids `held`, or zeros
  // if another rank has it. `out` is F64 or F32. A token -1 - s stands for the
  // one in row s of `last_tokens`.
  virtual void Embed(const Matrix& table, Range held, View tokens,
                     View last_tokens, View out) = 0;

  // out[i] = x[indices[i]]
  virtual void GatherRows(View x, View indices, View out) = 0;

  virtual void RmsNorm(View x, View weight, float epsilon, View out) = 0;

  // out = x * transpose(weights) + bias. The bias is optional.
  virtual void MatMul(View x, const Matrix& weights, View bias, View out) = 0;

  // The same product for a rank that holds only some inputs. If `out` is F64,
  // the sum over each run of `atom` inputs is rounded to a multiple of
  // kSumQuantum before it is added. If F32, it is a plain sum.
  virtual void PartialMatMul(View x, const Matrix& weights, int64_t atom,
                             View out) = 0;

  // For each token and each of its choices, adds the product with the chosen
  // matrix to `out`.
  virtual void GroupedMatMul(const GroupedMatMulArgs& args) = 0;

  // residual += F32(sum) + bias. The bias is optional. Adds the number of F64
  // sums that are not below kSumLimit to the I32 in `overflows`. If `next` has
  // a weight, goes on as RmsNorm of the residual would, to the same bits.
  virtual void AddToResidual(View sum, View bias, View residual, View overflows,
                             const NextNorm& next) = 0;

  // out = silu(gate) * up, where each row of `gate_up` is [gate | up].
  virtual void SiluGate(View gate_up, View out) = 0;

  // x *= activation(gate), where `gate` has the columns of `x`, or one for all.
  virtual void Gate(Activation activation, View gate, View x) = 0;

  // Fills each token's row of `experts` (I32) and of `weights`, best expert
  // first. The bias is optional. Ties go to the lower index, and NaN is below
  // every number.
  virtual void Route(const model::RouterSpec& router, View logits, View bias,
                     View experts, View weights) = 0;

  // Each row of `out` becomes magnitude * [cos | sin] of position *
  // frequencies.
  // That angle is rounded to F32.
  virtual void RopeAngles(View positions, View frequencies, float magnitude,
                          View out) = 0;

  // Rotates queries and keys, then stores keys and values. An F16 cache gets
  // NaN for what is beyond its range, so that the sequence fails: clamped, the
  // value would give other tokens, and as infinity a key might go unnoticed.
  virtual void RopeAndCache(const RopeAndCacheArgs& args) = 0;

  // Causal attention, scaled by dim^-0.5, reading all keys and values, this
  // step's too, from the cache.
  virtual void Attention(const AttentionArgs& args) = 0;

  virtual LatentOps& latent() = 0;
  virtual RecurrentOps& recurrent() = 0;
  virtual SamplingOps& sampling() = 0;
};

}  // namespace anyshard

#endif  // ANYSHARD_KERNELS_BACKEND_H_
