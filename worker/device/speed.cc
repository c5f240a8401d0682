#include "worker/device/speed.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "common/base/clock.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "common/host/limits.h"
#include "worker/model/workspace.h"

namespace anyshard::device {
namespace {

constexpr int64_t kColumns = 4096;
constexpr int64_t kRowBytes = kColumns * sizeof(uint16_t);
constexpr int64_t kMostTokens = 1024;
// Two periods of a cgroup's CPU quota.
constexpr std::chrono::milliseconds kWindow{200};
// A product that takes this long says as much as a larger one would.
constexpr std::chrono::milliseconds kLongEnough{8};
// So much work hides the cost of waiting for a GPU.
constexpr std::chrono::milliseconds kBatch{2};

struct Shape {
  int64_t rows;
  int64_t tokens;
};

class Product {
 public:
  Product(Backend& backend, Shape shape)
      : backend_(backend), shape_(shape), memory_(backend) {}

  absl::Status Prepare() {
    const auto read = [](Range rows, void* out) {
      constexpr uint16_t kSmallBf16 = 0x3c23;
      std::fill_n(static_cast<uint16_t*>(out), rows.size() * kColumns,
                  kSmallBf16);
      return absl::OkStatus();
    };
    ASSIGN_OR_RETURN(weights_,
                     backend_.Load({shape_.rows, kColumns, DType::kBF16,
                                    quant::WeightFormat::kBF16, read}));
    ASSIGN_OR_RETURN(x_, memory_.Make(DType::kF32, shape_.tokens, kColumns));
    ASSIGN_OR_RETURN(out_,
                     memory_.Make(DType::kF32, shape_.tokens, shape_.rows));
    backend_.Upload(std::vector<float>(x_.size(), 0.5F).data(), x_);
    return backend_.Synchronize();
  }

  absl::StatusOr<Clock::duration> Time(int64_t repeats) {
    const TimePoint start = Clock::now();
    for (int64_t i = 0; i < repeats; ++i)
      backend_.Run(ops::MatMul{x_, *weights_, {}, out_});
    RETURN_IF_ERROR(backend_.Synchronize());
    return std::max(Clock::now() - start, Clock::duration(1));
  }

 private:
  Backend& backend_;
  const Shape shape_;
  runner::Workspace memory_;
  std::unique_ptr<Matrix> weights_;
  View x_;
  View out_;
};

// Multiply-adds per second, on the first of these ever larger shapes that takes
// long enough, or else on the last.
absl::StatusOr<double> Rate(Backend& backend, std::span<const Shape> shapes) {
  const Shape shape = shapes.front();
  Clock::duration once = Clock::duration::max();
  {
    Product product(backend, shape);
    RETURN_IF_ERROR(product.Prepare());
    // The first may have to load kernels, and either may be interrupted.
    for (int attempt = 0; attempt < 2; ++attempt) {
      ASSIGN_OR_RETURN(const Clock::duration time, product.Time(1));
      once = std::min(once, time);
    }
    if (once >= kLongEnough || shapes.size() == 1) {
      const int64_t repeats = 1 + kBatch / once;
      int64_t done = 0;
      const TimePoint start = Clock::now();
      for (; Clock::now() - start < kWindow; done += repeats)
        RETURN_IF_ERROR(product.Time(repeats).status());
      return static_cast<double>(done * shape.rows * shape.tokens * kColumns) /
             Seconds(Clock::now() - start);
    }
  }
  return Rate(backend, shapes.subspan(1));
}

// Enough to overflow the caches, if there is room for that.
int64_t StreamedBytes(const DeviceInfo& device) {
  constexpr int64_t kLeast = 4 * kMiB;
  constexpr int64_t kMost = 256 * kMiB;
  if (device.gpu) return std::clamp(device.gpu->free_bytes / 4, kLeast, kMost);
  const int64_t cache = sysconf(_SC_LEVEL3_CACHE_SIZE);
  const int64_t wanted = cache > 0 ? std::max(2 * cache, 64 * kMiB) : kMost;
  return std::clamp(
      std::min(wanted, host::ReadHostLimits().available_memory / 16), kLeast,
      kMost);
}

}  // namespace

absl::StatusOr<v1::Speed> MeasureSpeed(Device& device, int threads) {
  ASSIGN_OR_RETURN(const DeviceInfo info, device.Describe());
  ASSIGN_OR_RETURN(const std::unique_ptr<Backend> backend,
                   device.OpenBackend({.threads = threads,
                                       .exact = false,
                                       .step_tokens = kMostTokens,
                                       .slots = 1,
                                       .context_tokens = kMostTokens}));
  const int64_t rows = StreamedBytes(info) / kRowBytes;
  const Shape one_token[] = {
      {rows / 512, 1}, {rows / 64, 1}, {rows / 8, 1}, {rows, 1}};
  constexpr Shape kManyTokens[] = {{16, 16},    {64, 32},
                                   {256, 64},   {1024, 128},
                                   {4096, 256}, {8192, kMostTokens}};
  ASSIGN_OR_RETURN(const double weights, Rate(*backend, one_token));
  ASSIGN_OR_RETURN(const double products, Rate(*backend, kManyTokens));
  v1::Speed speed;
  speed.set_bytes_per_second(weights * sizeof(uint16_t));
  speed.set_products_per_second(products);
  speed.set_threads(threads);
  return speed;
}

}  // namespace anyshard::device
