#include "kernels/cpu/self_check.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/log.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/model/limits.h"
#include "kernels/cpu/cpu_backend.h"

namespace anyshard::cpu {
namespace {

// The named results of one kernel set on fixed inputs.
class Probe {
 public:
  using Results = std::vector<std::pair<std::string, std::string>>;

  static absl::StatusOr<Results> Run(const KernelSet& kernels) {
    Probe probe;
    for (const bool narrow : {true, false}) {
      const std::unique_ptr<Backend> backend =
          MakeBackend({.kernels = &kernels, .narrow_activations = narrow});
      for (const quant::WeightFormat format :
           {quant::WeightFormat::kF32, quant::WeightFormat::kF16,
            quant::WeightFormat::kBF16, quant::WeightFormat::kInt8,
            quant::WeightFormat::kInt4}) {
        RETURN_IF_ERROR(probe.Floats(*backend, format));
      }
      RETURN_IF_ERROR(probe.Codes(*backend, quant::WeightFormat::kCoded4,
                                  {quant::kQuantBlock, DType::kBF16, true}));
      RETURN_IF_ERROR(probe.Codes(*backend, quant::WeightFormat::kCoded8,
                                  {0, DType::kF32, true}));
      if (narrow)
        RETURN_IF_ERROR(probe.Codes(*backend, quant::WeightFormat::kFp8,
                                    {quant::kQuantBlock, DType::kF16}));
      probe.Attention(*backend, narrow ? DType::kF16 : DType::kF32);
      probe.Latent(*backend, narrow ? DType::kF16 : DType::kF32);
      if (narrow) continue;
      probe.Rows(*backend);
      probe.Recurrent(*backend);
    }
    probe.Sampling(kernels);
    return std::move(probe.results_);
  }

 private:
  static constexpr int64_t kTokens = 7;
  // A full panel and a narrow one.
  static constexpr int64_t kRows = kPanelRows + 5, kColumns = 45;

  // This back end's memory is the host's, so vectors can stand in for buffers.
  View Make(DType dtype, int64_t rows, int64_t columns) {
    return View::Dense(
        memory_.emplace_back(rows * columns * SizeOf(dtype) + kCacheSlack)
            .data(),
        dtype, rows, columns);
  }

  View Random(DType dtype, int64_t rows, int64_t columns) {
    const View view = Make(dtype, rows, columns);
    for (int64_t i = 0; i < view.size(); ++i) {
      const float value =
          static_cast<float>(static_cast<int32_t>(Mix64(++draws_))) * 0x1p-30F;
      if (dtype == DType::kF32) {
        view.Row<float>(0)[i] = value;
      } else {
        view.Row<uint16_t>(0)[i] =
            dtype == DType::kF16 ? FloatToF16(value) : FloatToBf16(value);
      }
    }
    return view;
  }

  View Counting(int64_t rows, int32_t first) {
    const View view = Make(DType::kI32, rows, 1);
    std::iota(view.Row<int32_t>(0), view.Row<int32_t>(rows), first);
    return view;
  }

  void Keep(std::string name, View view) {
    results_.emplace_back(std::move(name),
                          std::string(view.Row<char>(0), view.bytes()));
  }

  template <typename T>
  void KeepValue(std::string name, const T& value) {
    results_.emplace_back(
        std::move(name),
        std::string(reinterpret_cast<const char*>(&value), sizeof(value)));
  }

  static View Chunks(ChunkInfo& chunk) {
    return View::Dense(&chunk, DType::kI32, 1, kWordsIn<ChunkInfo>);
  }

  absl::Status Floats(Backend& backend, quant::WeightFormat format) {
    const DType stored = quant::TraitsOf(format).dtype;
    const View values = Random(stored, kRows, kColumns);
    const auto read = [&](Range rows, void* out) {
      backend.Download(values.Rows(rows), out);
      return absl::OkStatus();
    };
    return MatMuls(backend, {kRows, kColumns, stored, format, read});
  }

  absl::Status Codes(Backend& backend, quant::WeightFormat format,
                     quant::Scaling scaling) {
    const auto read = [&](Range rows, CodedRows out) {
      const auto code = [&] {
        const auto any = static_cast<uint8_t>(Mix64(++draws_) >>
                                              (64 - quant::BitsOf(format)));
        return static_cast<uint8_t>(
            format == quant::WeightFormat::kFp8 ? any & ~8 : any);  // Not NaN.
      };
      const int64_t groups = rows.size() * scaling.Groups(kColumns);
      std::generate_n(out.codes, rows.size() * kColumns, code);
      std::generate_n(out.scales, groups, [&] { return code() / 256.0F; });
      if (scaling.zeros) std::generate_n(out.zeros, groups, code);
      return absl::OkStatus();
    };
    return MatMuls(backend, {.rows = kRows,
                             .columns = kColumns,
                             .format = format,
                             .scaling = scaling,
                             .read_coded = read});
  }

  absl::Status MatMuls(Backend& backend, const MatrixSource& source) {
    const quant::WeightFormat format = source.format;
    ASSIGN_OR_RETURN(const auto weights, backend.Load(source));
    const View one = Make(DType::kF32, 1, kRows);
    backend.MatMul(Random(DType::kF32, 1, kColumns), *weights,
                   Random(DType::kF32, 1, kRows), one);
    Keep(absl::StrCat(Name(format), " matmul"), one);
    const View many = Make(DType::kF64, 6, kRows);
    backend.PartialMatMul(Random(DType::kF32, many.rows, kColumns), *weights,
                          quant::kQuantBlock, many);
    Keep(absl::StrCat(Name(format), " partial matmul"), many);
    return absl::OkStatus();
  }

  void Attention(Backend& backend, DType cache_dtype) {
    constexpr int32_t kPosition = kSegmentTokens - 3;
    const Heads heads{.dim = 18, .queries = {0, 2}, .group = 2};
    const int64_t pages = CeilDiv(kPosition + kTokens, model::kPageTokens);
    const View cache =
        Random(cache_dtype, pages, heads.dim * 2 * model::kPageTokens);
    const View qkv = Random(DType::kF32, kTokens, 4 * heads.dim);
    const View norm = Random(DType::kF32, 1, heads.dim);
    backend.RopeAndCache({qkv, heads, norm, norm, 1e-6F,
                          Random(DType::kF32, kTokens, heads.dim), false,
                          Counting(kTokens, kPosition), cache});
    Keep("rope", cache);
    ChunkInfo chunk{.tokens = kTokens, .position = kPosition};
    const View out = Make(DType::kF32, kTokens, 2 * heads.dim);
    backend.Attention({qkv.Columns({0, out.columns}), heads, cache,
                       Chunks(chunk), Counting(pages, 0), 40, out});
    Keep("attention", out);
  }

  void Latent(Backend& backend, DType cache_dtype) {
    constexpr int32_t kPosition = kSegmentTokens + 2;
    constexpr int64_t kHeads = 2, kRank = 17, kRope = 2, kDim = kRank + kRope;
    LatentOps& ops = backend.latent();
    const int64_t pages = CeilDiv(kPosition + 1, model::kPageTokens);
    const View cache = Random(cache_dtype, pages, kDim * model::kPageTokens);
    const View entry = Random(DType::kF32, 1, kDim);
    ops.LayerNorm(entry, Random(DType::kF32, 1, kDim),
                  Random(DType::kF32, 1, kDim), 1e-6F, entry);
    Keep("layer norm", entry);
    ops.Store(entry, Counting(1, kPosition), cache);
    Keep("latent cache", cache);
    ChunkInfo chunk{.tokens = 1, .position = kPosition};
    const View out = Random(DType::kF32, 1, kHeads * kRank);
    ops.Attend({kHeads,
                Random(DType::kF32, 1, out.columns),
                Random(DType::kF32, 1, kHeads * kRope),
                cache,
                Chunks(chunk),
                Counting(pages, 0),
                {},
                0.3F,
                out});
    Keep("latent attention", out);
    chunk.position = kTokens;
    const View scores = Make(DType::kF32, 1, kTokens + 1);
    ops.Select({Random(DType::kF32, 1, kDim * kDim),
                Random(DType::kF32, 1, kDim), cache, Chunks(chunk),
                Counting(pages, 0), scores, Make(DType::kI32, 1, 1)});
    Keep("the indexer", scores);
  }

  void Recurrent(Backend& backend) {
    constexpr int64_t kDim = 5, kValueDim = 83, kTaps = 3;
    const View qkv = Random(DType::kF32, kTokens, 2 * kDim + kValueDim);
    ChunkInfo chunk{.tokens = kTokens};
    backend.recurrent().Convolve(
        {qkv, Random(DType::kF32, qkv.columns, kTaps), Chunks(chunk),
         Make(DType::kF32, 1, (kTaps - 1) * qkv.columns)});
    Keep("convolution", qkv);
    const View out = Make(DType::kF32, kTokens, kValueDim);
    backend.recurrent().DeltaRule({{.dim = kDim, .queries = {0, 1}},
                                   kValueDim,
                                   qkv,
                                   Random(DType::kF32, kTokens, 1),
                                   Random(DType::kF32, kTokens, 1),
                                   Random(DType::kF32, 1, 1),
                                   Random(DType::kF32, 1, 1),
                                   Chunks(chunk),
                                   Make(DType::kF32, 1, kDim * kValueDim),
                                   out});
    Keep("the delta rule", out);
  }

  void Rows(Backend& backend) {
    constexpr int64_t kWidth = 53;
    const View row = Make(DType::kF32, 1, kWidth);
    backend.SiluGate(Random(DType::kF32, 1, 2 * kWidth), row);
    Keep("gated activation", row);
    const View sum = Make(DType::kF64, 1, kWidth);
    std::iota(sum.Row<double>(0), sum.Row<double>(1), 0.1);
    backend.AddToResidual(sum, Random(DType::kF32, 1, kWidth), row,
                          Make(DType::kI32, 1, 1), {});
    Keep("residual", row);
    backend.Gate(Activation::kSigmoid, Random(DType::kF32, 1, kWidth), row);
    Keep("gate", row);
    backend.latent().Rotate(row, kWidth, Random(DType::kF32, 1, kWidth - 1),
                            /*interleaved=*/true);
    Keep("interleaved rope", row);
  }

  void Sampling(const KernelSet& kernels) {
    constexpr int64_t kWidth = 53, kFirstId = 7, kListed = 5;
    const View logits = Random(DType::kF32, 1, kWidth);
    kernels.penalize({.repetition = 1.3F, .frequency = 0.02F, .presence = 0.1F},
                     Counting(kWidth, 0).Row<int32_t>(0), kWidth,
                     logits.Row<float>(0));
    Keep("penalties", logits);
    const LogitSpan row = {logits.Row<float>(0), kWidth, kFirstId};
    TokenKey keys[kListed] = {};
    kernels.find_greatest(row, kListed, keys);
    KeepValue("likeliest tokens", keys);
    const Filter filter{
        .temperature = 0.8F, .peak = LogitOf(keys[0]), .cut = KeyOf(-1, 0)};
    KeepValue("ranks", kernels.count_ahead(row, keys[kListed - 1]));
    KeepValue("softmax", kernels.sum_mass(row, filter));
    Histogram histogram = {};
    kernels.fill_bins(row, filter, Weight::kMass, filter.cut, keys[1],
                      ShiftOfDigit(1), histogram.bins);
    KeepValue("top-p", histogram);
    KeepValue("sampling",
              kernels.find_candidate(row, {.temperature = 0.8F, .key = {1, 2}},
                                     filter.cut));
  }

  uint64_t draws_ = 0;
  std::vector<std::vector<std::byte>> memory_;
  Results results_;
};

}  // namespace

absl::Status SelfCheck(const KernelSet& kernels) {
  ASSIGN_OR_RETURN(const Probe::Results expected, Probe::Run(kPortableKernels));
  ASSIGN_OR_RETURN(const Probe::Results actual, Probe::Run(kernels));
  for (size_t i = 0; i < expected.size(); ++i) {
    if (actual[i] != expected[i]) {
      return absl::InternalError(
          absl::StrFormat("the %s kernels give other bits than the portable "
                          "ones in %s; please report this",
                          kernels.name, expected[i].first));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<const KernelSet*> ChooseKernelSet(
    std::span<const KernelSet* const> sets, absl::string_view name) {
  std::vector<std::string> names;
  for (const KernelSet* kernels : sets) {
    names.emplace_back(kernels->name);
    if (!name.empty() && name != kernels->name) continue;
    const absl::Status status = SelfCheck(*kernels);
    if (status.ok()) return kernels;
    if (!name.empty()) return status;
    LogWarning("%s", status.message());
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "this CPU has no usable kernel set \"%s\": choose from %s", name,
      absl::StrJoin(names, ", ")));
}

}  // namespace anyshard::cpu
