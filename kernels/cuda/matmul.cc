#include "kernels/cuda/matmul.h"

#include <algorithm>
#include <limits>

#include "common/base/status.h"
#include "kernels/cuda/packing.h"
#include "kernels/cuda/product.h"
#include "kernels/cuda/product_scratch.h"
#include "kernels/cuda/status.h"

namespace anyshard::cuda {
namespace {

// The type in which cuBLAS is to multiply.
DType BlasType(const DeviceMatrix& weights, const BackendOptions& options) {
  if (options.float32 || weights.element == Element::kF32) return DType::kF32;
  return weights.element == Element::kF16 && weights.transform == nullptr
             ? DType::kF16
             : DType::kBF16;
}

bool IsStoredAs(const DeviceMatrix& weights, DType dtype) {
  if (dtype == DType::kF32) return weights.element == Element::kF32;
  return weights.element ==
         (dtype == DType::kF16 ? Element::kF16 : Element::kBF16);
}

bool SuitsBlas(const MatMulCall& call, const BackendOptions& options) {
  if (call.out.dtype != DType::kF32 || call.weights.columns == 0) return false;
  const DType dtype = BlasType(call.weights, options);
  const Tuning& tuning = options.tuning;
  if (IsStoredAs(call.weights, dtype))
    return call.out.rows >= tuning.blas_tokens;
  return call.out.rows >= (dtype == DType::kF32 ? tuning.widen_to_f32_tokens
                                                : tuning.widen_to_bf16_tokens);
}

Jobs JobsOf(const MatMulCall& call) {
  return {.count = static_cast<int>(call.out.rows), .matrix = call.weights};
}

// The call's activations, transformed and as `dtype`, in scratch. They have the
// padded width of the weights.
absl::StatusOr<View> Prepare(const MatMulCall& call, DType dtype,
                             const Context& context) {
  const ProductScratch scratch(context);
  const int stride = call.weights.stride();
  if (dtype == DType::kF16) {
    RETURN_IF_ERROR(CUDA_STATUS(PrepareF16Inputs(
        call.x.Columns({0, call.weights.columns}), scratch.inputs(), stride,
        scratch.work(), context.stream())));
  } else {
    RETURN_IF_ERROR(
        CUDA_STATUS(PrepareInputs(JobsOf(call), {call.x.address, call.x.stride},
                                  call.weights.transform != nullptr, dtype,
                                  scratch.inputs(), stride, context.stream())));
  }
  return View::Dense(scratch.inputs(), dtype, call.out.rows, stride);
}

absl::Status MultiplyWithBlas(const MatMulCall& call, View x,
                              const Context& context, const Blas& blas) {
  const ProductScratch scratch(context);
  const DeviceMatrix& weights = call.weights;
  if (IsStoredAs(weights, x.dtype)) {
    RETURN_IF_ERROR(blas.Multiply(
        x, {weights.values, x.dtype, weights.rows, x.columns, weights.stride()},
        call.out));
  } else {
    // Equal strips, in whole tiles of cuBLAS's if there is room.
    const int64_t room =
        scratch.half_bytes() / (weights.stride() * SizeOf(x.dtype));
    const int64_t unit = room >= 256 ? 256 : kTileRows;
    const int64_t strips = CeilDiv(weights.rows, room / unit * unit);
    const int64_t strip = RoundUp(CeilDiv(weights.rows, strips), unit);
    for (int64_t first = 0; first < weights.rows; first += strip) {
      const Range rows =
          Range{first, first + strip}.Intersect({0, weights.rows});
      RETURN_IF_ERROR(CUDA_STATUS(
          WidenRows(weights, rows, x.dtype, scratch.work(), context.stream())));
      RETURN_IF_ERROR(blas.Multiply(
          x,
          {scratch.work(), x.dtype, rows.size(), x.columns, weights.stride()},
          call.out.Columns(rows)));
    }
  }
  return CUDA_STATUS(Rescale(x.dtype == DType::kF16 ? scratch.work() : nullptr,
                             call.bias, call.out, context.stream()));
}

// How the columns are shared out, among the warps of a block or among blocks.
struct Cut {
  int run = 0;
  int splits = 1;
  int slices = 1;
};

// Cuts the columns as finely as it takes to fill the GPU with `blocks` for each
// slice. Where bits are promised, only the dealing of the runs is free.
Cut ChooseCut(const MatMulCall& call, bool few, int64_t blocks,
              const Context& context) {
  const Tuning& tuning = context.options().tuning;
  const int columns = call.weights.columns;
  const int64_t processors = context.multiprocessors();
  const bool rounds = call.out.dtype == DType::kF64;
  // F64 slices are added in place, and F32 ones wait in scratch.
  const int64_t room =
      rounds ? std::numeric_limits<int64_t>::max()
             : ProductScratch(context).half_bytes() / call.out.bytes();
  const bool slices =
      room >= kMaxSplits &&
      (few ? 100 * blocks <= tuning.slice_percent * processors &&
                 columns >= tuning.slice_columns
           : 2 * blocks <= tuning.many_blocks * processors);
  int64_t wanted = 1;
  if (few) {
    wanted = slices ? std::min<int64_t>(room, tuning.most_slices)
                    : std::clamp<int64_t>(
                          CeilDiv(processors * tuning.busy_warps, blocks),
                          tuning.least_splits, kMaxSplits);
  } else if (slices) {
    wanted =
        std::min<int64_t>(tuning.many_blocks * processors / blocks, kMaxSplits);
  }

  const bool fixed = !rounds && context.options().exact;
  int run = fixed ? RunFor(columns) : RunFor(columns, static_cast<int>(wanted));
  int parts = static_cast<int>(std::max<int64_t>(1, CeilDiv(columns, run)));
  if (rounds) {
    run = RunOfAtom(call.atom, columns);
    parts =
        static_cast<int>(std::clamp<int64_t>(CeilDiv(columns, run), 1, parts));
  }
  return {.run = run,
          .splits = few && !slices ? parts : 1,
          .slices = slices ? parts : 1};
}

absl::Status MultiplyWithKernels(const MatMulCall& call, View x, bool plain,
                                 const Context& context) {
  const View out = call.out;
  const bool few = x.dtype == DType::kF32;
  const int blocks =
      static_cast<int>(CeilDiv(out.rows, few ? kFewJobs : ManyJobs(out.dtype)));
  const Cut cut = ChooseCut(
      call, few, blocks * CeilDiv(out.columns, few ? kTileRows : kManyRows),
      context);
  Product product = {
      .jobs = JobsOf(call),
      .arithmetic = ArithmeticOf(call.weights.element, plain),
      .plain = plain,
      .x = {x.address, x.stride},
      .run = cut.run,
      .share = ShareFor(call.weights.columns, cut.run, cut.splits * cut.slices),
      .rows = {0, out.columns},
      .total = out.dtype,
      .out = {out.address, out.stride},
      .bias = call.bias,
      .slices = cut.slices};
  float* const parts = ProductScratch(context).work();
  if (cut.slices > 1 && out.dtype == DType::kF64) {
    product.adds = true;
    RETURN_IF_ERROR(CUDA_STATUS(cudaMemset2DAsync(
        out.address, out.stride * sizeof(double), 0,
        out.columns * sizeof(double), out.rows, context.stream())));
  } else if (cut.slices > 1) {
    product.out = {parts, out.columns};
    product.slice_stride = out.size();
    product.bias = nullptr;
  }
  RETURN_IF_ERROR(
      few ? CUDA_STATUS(MultiplyFew(product, blocks, cut.splits,
                                    context.options().tuning.block_warps,
                                    context.stream()))
          : CUDA_STATUS(MultiplyMany(product, blocks, context.stream())));
  if (product.slice_stride == 0) return absl::OkStatus();
  return CUDA_STATUS(
      AddSlices(parts, cut.slices, call.bias, out, context.stream()));
}

}  // namespace

absl::Status ReserveScratchFor(const DeviceMatrix& weights, Context& context) {
  const BackendOptions& options = context.options();
  const int64_t stride = weights.stride();
  return ProductScratch::Reserve(
      context, kTileRows * stride * SizeOf(DType::kF32),
      options.step_tokens * stride * SizeOf(BlasType(weights, options)));
}

absl::Status Multiply(const MatMulCall& call, const Context& context,
                      const Blas* blas) {
  if (call.out.size() == 0) return absl::OkStatus();
  const DeviceMatrix& weights = call.weights;
  ANYSHARD_CHECK(call.out.columns == weights.rows);
  const bool plain =
      NeedsF32(context.options().float32, call.out.dtype, call.atom);
  const bool library = blas != nullptr && SuitsBlas(call, context.options());
  const Tuning& tuning = context.options().tuning;
  const bool few = call.out.rows <= tuning.few_tokens ||
                   weights.rows <= tuning.few_rows ||
                   ArithmeticOf(weights.element, plain) == Arithmetic::kF32;
  DType dtype = few ? DType::kF32 : DType::kBF16;
  if (library) dtype = BlasType(weights, context.options());

  const bool prepares = weights.columns > 0 &&
                        (dtype != DType::kF32 || weights.transform != nullptr);
  const int64_t most = prepares ? ProductScratch(context).half_bytes() /
                                      (weights.stride() * SizeOf(dtype))
                                : call.out.rows;
  const int64_t tokens = CeilDiv(call.out.rows, CeilDiv(call.out.rows, most));
  for (int64_t first = 0; first < call.out.rows; first += tokens) {
    const Range rows =
        Range{first, first + tokens}.Intersect({0, call.out.rows});
    const MatMulCall pass = {call.x.Rows(rows), weights, call.bias, call.atom,
                             call.out.Rows(rows)};
    View x = pass.x.Columns({0, weights.columns});
    if (prepares) {
      ASSIGN_OR_RETURN(x, Prepare(pass, dtype, context));
    }
    RETURN_IF_ERROR(library ? MultiplyWithBlas(pass, x, context, *blas)
                            : MultiplyWithKernels(pass, x, plain, context));
  }
  return absl::OkStatus();
}

}  // namespace anyshard::cuda
