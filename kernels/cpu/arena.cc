#include "kernels/cpu/arena.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/base/units.h"

namespace anyshard::cpu {
namespace {

constexpr int64_t kRegionBytes = kGiB;
constexpr int64_t kHugePage = 2 * kMiB;
constexpr int64_t kAlignment = 64;

using Bytes = std::span<std::byte>;

std::byte* End(Bytes bytes) { return bytes.data() + bytes.size(); }

std::byte* AlignDown(std::byte* address, int64_t alignment) {
  return address - reinterpret_cast<intptr_t>(address) % alignment;
}

std::byte* AlignUp(std::byte* address, int64_t alignment) {
  return AlignDown(address + alignment - 1, alignment);
}

// Zeroes `freed`, and gives back those of its pages that lie within `hole`, the
// rest of which is zero already.
void Erase(Bytes freed, Bytes hole) {
  const int64_t page = getpagesize();
  std::byte* begin =
      std::max(AlignDown(freed.data(), page), AlignUp(hole.data(), page));
  std::byte* end =
      std::min(AlignUp(End(freed), page), AlignDown(End(hole), page));
  if (begin >= end || madvise(begin, end - begin, MADV_DONTNEED) != 0)
    begin = end = End(freed);
  if (freed.data() < begin) std::memset(freed.data(), 0, begin - freed.data());
  if (end < End(freed)) std::memset(end, 0, End(freed) - end);
}

}  // namespace

// Reserved addresses, and the holes in them. Every hole is zero.
class Arena::Space {
 public:
  ~Space() {
    for (const Bytes region : regions_) munmap(region.data(), region.size());
  }

  // From the start of the smallest hole that is large enough.
  absl::StatusOr<Bytes> Take(int64_t size) {
    const std::lock_guard lock(mutex_);
    if (by_size_.empty() || by_size_.rbegin()->first < size)
      RETURN_IF_ERROR(Reserve(size));
    const Bytes hole = Remove(by_size_.lower_bound({size, nullptr})->second);
    Add(hole.subspan(size));
    return hole.first(size);
  }

  void Return(Bytes freed) {
    const std::lock_guard lock(mutex_);
    Bytes hole = freed;
    if (holes_.contains(End(freed)))
      hole = {hole.data(), End(Remove(End(freed)))};
    if (auto before = holes_.lower_bound(freed.data());
        before != holes_.begin() && End((--before)->second) == freed.data()) {
      hole = {Remove(before->first).data(), End(hole)};
    }
    Erase(freed, hole);
    Add(hole);
  }

 private:
  absl::Status Reserve(int64_t least) {
    const int64_t size =
        std::max(kRegionBytes, RoundUp(least, kHugePage)) + kHugePage;
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED)
      return absl::ErrnoToStatus(
          errno,
          absl::StrCat("cannot reserve ", FormatBytes(size), " of memory"));
    madvise(start, size, MADV_HUGEPAGE);  // Only a hint, so it may fail.
    const Bytes region =
        regions_.emplace_back(static_cast<std::byte*>(start), size);
    Add(Bytes(AlignUp(region.data(), kHugePage), size - kHugePage));
    return absl::OkStatus();
  }

  void Add(Bytes hole) {
    if (hole.empty()) return;
    holes_[hole.data()] = hole;
    by_size_.emplace(std::ssize(hole), hole.data());
  }

  Bytes Remove(std::byte* start) {
    const Bytes hole = holes_.extract(start).mapped();
    by_size_.erase({std::ssize(hole), start});
    return hole;
  }

  std::mutex mutex_;
  std::vector<Bytes> regions_;
  std::map<std::byte*, Bytes> holes_;  // By their start. No two touch.
  std::set<std::pair<int64_t, std::byte*>> by_size_;
};

class Arena::Lease final : public Buffer {
 public:
  Lease(std::shared_ptr<Space> space, Bytes bytes)
      : space_(std::move(space)), bytes_(bytes) {}
  ~Lease() override {
    ASAN_UNPOISON_MEMORY_REGION(bytes_.data(), bytes_.size());
    space_->Return(bytes_);
  }

  void* address() const override { return bytes_.data(); }

 private:
  const std::shared_ptr<Space> space_;
  const Bytes bytes_;
};

Arena::Arena() : space_(std::make_shared<Space>()) {}

absl::StatusOr<std::unique_ptr<Buffer>> Arena::Allocate(int64_t bytes) {
  // The gap after each buffer lets AddressSanitizer see an overrun.
  const int64_t footprint = RoundUp(bytes, kAlignment) + kAlignment;
  ASSIGN_OR_RETURN(const Bytes memory, space_->Take(footprint));
  ASAN_POISON_MEMORY_REGION(memory.data() + bytes, footprint - bytes);
  return std::make_unique<Lease>(space_, memory);
}

void CommitPages(std::span<std::byte> memory) {
  // MADV_POPULATE_WRITE, which older headers lack.
  constexpr int kPopulateForWriting = 23;
  if (memory.empty()) return;
  std::byte* begin = AlignDown(memory.data(), getpagesize());
  // If this fails, the first write commits the page.
  madvise(begin, End(memory) - begin, kPopulateForWriting);
}

}  // namespace anyshard::cpu
