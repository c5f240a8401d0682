#include "kernels/cuda/grouped_matmul.h"

#include <algorithm>
#include <vector>

#include "common/base/status.h"
#include "kernels/cuda/product.h"
#include "kernels/cuda/product_scratch.h"
#include "kernels/cuda/status.h"

namespace anyshard::cuda {
namespace {

// A job's share of the bundles and their order.
constexpr int64_t kSortingBytes = sizeof(Bundle) + sizeof(int32_t);
// A job's least share of the products that wait to be added in order.
constexpr int64_t kProductBytes = kManyRows * sizeof(float);

// The product for as many tokens as scratch has room for. Its inputs half holds
// [activations | bundles | order].
class GroupedPass {
 public:
  GroupedPass(const ops::GroupedMatMul& args, const Context& context)
      : args_(args),
        set_(static_cast<const CudaSet&>(*args.weights)),
        tuning_(context.options().tuning),
        scratch_(context),
        stream_(context.stream()),
        plain_(NeedsF32(context.options().float32, args.out.dtype, args.atom)) {
    for (const Element element : set_.elements) {
      const Arithmetic arithmetic = ArithmeticOf(element, plain_);
      if (std::count(arithmetics_.begin(), arithmetics_.end(), arithmetic) == 0)
        arithmetics_.push_back(arithmetic);
    }
  }

  int64_t MostTokens() const {
    int64_t bytes = k() * kSortingBytes + InputBytes();
    if (ordered()) bytes = std::max(bytes, k() * kProductBytes);
    return scratch_.half_bytes() / bytes;
  }

  absl::Status Run(Range tokens) const {
    const View choices = args_.choices.Rows(tokens);
    const View out = args_.out.Rows(tokens);
    Product product = {
        .jobs = {.count = static_cast<int>(choices.size()),
                 .k = static_cast<int>(k()),
                 .set = static_cast<const DeviceMatrix*>(set_.table->address()),
                 .set_size = set_.size,
                 .choices = choices.Row<int32_t>(0),
                 .choices_stride = choices.stride},
        .plain = plain_,
        .run = rounds() ? RunOfAtom(args_.atom, set_.stride) : 0,
        .total = out.dtype,
        .out = {out.address, out.stride, args_.out_step},
        .adds = !ordered()};
    // Products that meet in F32 wait in scratch, some rows at a time, so that
    // they add up alike in every run and no weight is read twice.
    const int64_t window = ordered() ? scratch_.half_bytes() /
                                           (choices.size() * kProductBytes) *
                                           kManyRows
                                     : set_.rows;
    for (int64_t first = 0; first < set_.rows; first += window) {
      product.rows = Range{first, first + window}.Intersect({0, set_.rows});
      if (ordered())
        product.out = {scratch_.work(), k() * product.rows.size(),
                       product.rows.size()};
      for (const Arithmetic arithmetic : arithmetics_) {
        product.arithmetic = arithmetic;
        if (first == 0 || arithmetics_.size() > 1) {
          RETURN_IF_ERROR(Prepare(args_.x.Rows(tokens), product));
          RETURN_IF_ERROR(Sort(tokens.size(), product));
        }
        product.share =
            few(arithmetic) ? ShareOfSplit(product.run) : set_.stride;
        RETURN_IF_ERROR(
            few(arithmetic)
                ? CUDA_STATUS(MultiplyFew(product, Blocks(product), Splits(),
                                          tuning_.block_warps, stream_))
                : CUDA_STATUS(MultiplyMany(product, Blocks(product), stream_)));
      }
      if (ordered())
        RETURN_IF_ERROR(CUDA_STATUS(AddChoices(product.jobs, scratch_.work(),
                                               product.rows, out, stream_)));
    }
    return absl::OkStatus();
  }

 private:
  int64_t k() const { return args_.choices.columns; }
  bool rounds() const { return args_.out.dtype == DType::kF64; }
  bool ordered() const { return !rounds() && k() > 1 && args_.out_step == 0; }
  bool shares_inputs() const {
    return set_.same_inputs && (k() == 1 || args_.x_step == 0);
  }

  bool sorts() const {
    return args_.choices.rows > 1 && set_.size <= kMaxBundledSet &&
           (args_.choices.rows > tuning_.grouped_few_tokens ||
            args_.choices.size() * set_.rows * set_.stride >
                tuning_.sort_weights);
  }
  bool few(Arithmetic arithmetic) const {
    return !sorts() || arithmetic == Arithmetic::kF32 ||
           set_.rows <= tuning_.few_rows ||
           args_.choices.rows <= tuning_.grouped_few_tokens ||
           args_.choices.size() <=
               int64_t{tuning_.grouped_few_jobs} * set_.members;
  }
  int BundleSize(Arithmetic arithmetic) const {
    return few(arithmetic) ? kFewJobs : ManyJobs(args_.out.dtype);
  }

  // No choices can make more bundles than this.
  int Blocks(const Product& product) const {
    const int jobs = product.jobs.count;
    return sorts() ? std::min(jobs, jobs / BundleSize(product.arithmetic) +
                                        set_.members)
                   : jobs;
  }
  int Splits() const {
    if (!rounds()) return set_.runs;
    return static_cast<int>(
        std::min<int64_t>(set_.runs, CeilDiv(set_.stride, args_.atom)));
  }

  int ShareOfSplit(int run) const {
    return rounds() ? ShareFor(set_.stride, run, Splits()) : 0;
  }

  // Of a token's prepared activations, for any arithmetic.
  int64_t InputBytes() const {
    int64_t size = 0;
    for (const Arithmetic arithmetic : arithmetics_) {
      if (set_.transforms || !few(arithmetic))
        size = std::max(size,
                        SizeOf(few(arithmetic) ? DType::kF32 : DType::kBF16));
    }
    return (shares_inputs() ? 1 : k()) * set_.stride * size;
  }

  absl::Status Prepare(View x, Product& product) const {
    const JobRows given = {x.address, x.stride, args_.x_step};
    const DType dtype = few(product.arithmetic) ? DType::kF32 : DType::kBF16;
    product.x = given;
    if (dtype == DType::kF32 && !set_.transforms) return absl::OkStatus();
    Jobs jobs = product.jobs;
    product.x = {scratch_.inputs(), k() * set_.stride, set_.stride};
    if (shares_inputs()) {
      jobs = {.count = static_cast<int>(x.rows), .matrix = set_.example};
      product.x = {scratch_.inputs(), set_.stride};
    }
    return CUDA_STATUS(PrepareInputs(jobs, given, set_.transforms, dtype,
                                     scratch_.inputs(), set_.stride, stream_));
  }

  absl::Status Sort(int64_t tokens, Product& product) const {
    if (!sorts()) return absl::OkStatus();
    auto* bundles =
        reinterpret_cast<Bundle*>(scratch_.inputs() + tokens * InputBytes());
    auto* order = reinterpret_cast<int32_t*>(bundles + product.jobs.count);
    product.bundles = bundles;
    product.order = order;
    return CUDA_STATUS(BundleJobs(product.jobs, BundleSize(product.arithmetic),
                                  bundles, Blocks(product), order, stream_));
  }

  const ops::GroupedMatMul& args_;
  const CudaSet& set_;
  const Tuning& tuning_;
  const ProductScratch scratch_;
  cudaStream_t stream_;
  const bool plain_;
  std::vector<Arithmetic> arithmetics_;  // Each takes a launch.
};

}  // namespace

absl::Status ReserveScratchFor(const CudaSet& set, Context& context) {
  const auto token_bytes = [&](DType inputs) {
    return set.choices *
           std::max(kSortingBytes + set.stride * SizeOf(inputs), kProductBytes);
  };
  return ProductScratch::Reserve(
      context, token_bytes(DType::kF32),
      context.options().step_tokens * token_bytes(DType::kBF16));
}

absl::Status MultiplyGrouped(const ops::GroupedMatMul& args,
                             const Context& context) {
  const auto& set = static_cast<const CudaSet&>(*args.weights);
  if (args.choices.size() == 0 || set.members == 0) return absl::OkStatus();
  ANYSHARD_CHECK(args.choices.columns <= set.choices);
  const GroupedPass pass(args, context);
  const int64_t all = args.choices.rows;
  const int64_t tokens = CeilDiv(all, CeilDiv(all, pass.MostTokens()));
  for (int64_t first = 0; first < all; first += tokens)
    RETURN_IF_ERROR(pass.Run({first, std::min(first + tokens, all)}));
  return absl::OkStatus();
}

}  // namespace anyshard::cuda
