#include "kernels/cpu/self_check.h"

#include <cmath>

#include "gtest/gtest.h"
#include "tests/support/status_matchers.h"

namespace anyshard::cpu {
namespace {

void Nudge(float& value) { value = std::nextafter(value, INFINITY); }

// Copies of the portable set, each with one function slightly wrong.
std::vector<KernelSet> BrokenSets() {
  std::vector<KernelSet> sets;
  const auto add = [&](const char* name) -> KernelSet& {
    sets.push_back(kPortableKernels);
    sets.back().name = name;
    return sets.back();
  };
  add("matmul").matmul = [](quant::WeightFormat format, bool narrow) {
    return kPortableKernels.matmul(
        format, narrow && format != quant::WeightFormat::kInt4);
  };
  add("attend").attend = [](const AttentionTask& task, SegmentResult& result) {
    kPortableKernels.attend(task, result);
    Nudge(result.values[0][task.value_dim - 1]);
  };
  add("store_kv").store_kv = [](const float* key, const float*,
                                const ops::RopeAndCache& args, auto... rest) {
    kPortableKernels.store_kv(key, key, args, rest...);
  };
  add("rms_norm").rms_norm = [](const float* x, const float* weight, float,
                                auto... rest) {
    kPortableKernels.rms_norm(x, weight, 0, rest...);
  };
  add("rotate").rotate = [](const float* angles, int64_t dim, bool interleaved,
                            float* head) {
    kPortableKernels.rotate(angles, dim, interleaved, head);
    Nudge(head[dim - 1]);
  };
  add("exponentiate").exponentiate = [](float* scores, Range visible,
                                        float scale) {
    return kPortableKernels.exponentiate(scores, visible, scale * 1.001F);
  };
  add("merge").merge = [](Softmax part, const float* values, float, int64_t dim,
                          Softmax& whole, float* out) {
    kPortableKernels.merge(part, values, 1, dim, whole, out);
  };
  add("rectified_dot").rectified_dot = [](const float* x, const float* weights,
                                          int64_t count) {
    return kPortableKernels.rectified_dot(x, weights, count - 1);
  };
  add("narrow").narrow = [](const float* x, int64_t count, auto... rest) {
    kPortableKernels.narrow(x, count - 1, rest...);
  };
  add("widen").widen = [](const void* x, DType dtype, int64_t count,
                          float* out) {
    kPortableKernels.widen(x, dtype, count, out);
    Nudge(out[count - 1]);
  };
  add("convolve").convolve = [](const ops::Convolve& args, Range channels) {
    kPortableKernels.convolve(args, channels);
    Nudge(args.x.Row<float>(0)[channels.end - 1]);
  };
  add("delta_rule").delta_rule = [](const ops::DeltaRule& args,
                                    const ChunkInfo& chunk, int64_t head) {
    kPortableKernels.delta_rule(args, chunk, head);
    Nudge(args.out.Row<float>(0)[0]);
  };
  std::get<RowKernel<ops::LayerNorm>>(add("layer_norm").rows) =
      [](const ops::LayerNorm& args, int64_t row) {
        ops::LayerNorm wrong = args;
        wrong.bias = args.weight;
        std::get<RowKernel<ops::LayerNorm>>(kPortableKernels.rows)(wrong, row);
      };
  add("gate").gate = [](Activation activation, auto... rest) {
    kPortableKernels.gate(
        activation == Activation::kSigmoid ? Activation::kSilu : activation,
        rest...);
  };
  add("add_to_residual").add_to_residual = [](const void* sum, DType dtype,
                                              const float* bias, int64_t count,
                                              float* residual) {
    return kPortableKernels.add_to_residual(sum, dtype, bias, count - 1,
                                            residual);
  };
  // Each operation on rows, left undone.
  const auto skip = [&]<typename Args>(RowKernel<Args>) {
    std::get<RowKernel<Args>>(add("rows").rows) = [](const Args&, int64_t) {};
  };
  std::apply([&](auto... kernels) { (skip(kernels), ...); },
             kPortableKernels.rows);
  add("penalize").penalize = [](const Adjustment&, const int32_t*, int64_t,
                                float*) {};
  add("find_greatest").find_greatest = [](LogitSpan row, auto... rest) {
    ++row.first_id;
    kPortableKernels.find_greatest(row, rest...);
  };
  add("count_ahead").count_ahead = [](auto... args) {
    return kPortableKernels.count_ahead(args...) + 1;
  };
  add("sum_mass").sum_mass = [](LogitSpan row, const Filter& filter) {
    return kPortableKernels.sum_mass(row, filter) + 1;
  };
  add("fill_bins").fill_bins = [](LogitSpan row, const Filter& filter, Weight,
                                  auto... rest) {
    kPortableKernels.fill_bins(row, filter, Weight::kCount, rest...);
  };
  add("find_candidate").find_candidate = [](LogitSpan row, const Draw& draw,
                                            TokenKey cut) {
    Candidate best = kPortableKernels.find_candidate(row, draw, cut);
    Nudge(best.score);
    return best;
  };
  return sets;
}

TEST(SelfCheckTest, EverySetPasses) {
  for (const KernelSet* kernels : SupportedKernelSets())
    EXPECT_OK(SelfCheck(*kernels));
}

TEST(ChooseKernelSetTest, TakesTheFastestOrTheOneNamed) {
  const std::vector<const KernelSet*> sets = SupportedKernelSets();
  EXPECT_EQ(sets.back(), &kPortableKernels);
  EXPECT_EQ(ChooseKernelSet(sets, "").value(), sets.front());
  for (const KernelSet* kernels : sets)
    EXPECT_EQ(ChooseKernelSet(sets, kernels->name).value(), kernels);
  EXPECT_THAT(ChooseKernelSet(sets, "mmx"),
              testing::AllOf(FailsWith("\"mmx\""), FailsWith("portable")));
}

TEST(ChooseKernelSetTest, PassesOverABrokenSetUnlessItIsNamed) {
  for (const KernelSet& broken : BrokenSets()) {
    const KernelSet* const sets[] = {&broken, &kPortableKernels};
    EXPECT_EQ(ChooseKernelSet(sets, "").value(), &kPortableKernels);
    EXPECT_THAT(
        ChooseKernelSet(sets, broken.name),
        testing::AllOf(FailsWith(broken.name), FailsWith("other bits")));
  }
}

}  // namespace
}  // namespace anyshard::cpu
