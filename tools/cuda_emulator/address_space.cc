#include "tools/cuda_emulator/address_space.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "tools/cuda_emulator/red_zones.h"

namespace anyshard::emulator {
namespace {

constexpr size_t kGuardBytes = 1 << 20;
constexpr int kReadWrite = PROT_READ | PROT_WRITE;
constexpr int kReserved = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

size_t RoundUp(size_t bytes, size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

// An allocation ends as near to the end of its pages as its alignment allows.
struct Pages {
  explicit Pages(const Allocation& allocation)
      : bytes(BytesFor(allocation.bytes)),
        address(allocation.address +
                RoundUp(allocation.bytes, AddressSpace::kAlignment) - bytes) {}

  static size_t BytesFor(size_t allocated) {
    return RoundUp(allocated, getpagesize());
  }
  uintptr_t guard_begin() const {
    return reinterpret_cast<uintptr_t>(address) - kGuardBytes;
  }
  uintptr_t guard_end() const {
    return reinterpret_cast<uintptr_t>(address) + bytes + kGuardBytes;
  }

  size_t bytes;
  std::byte* address;
};

// The device's protection key, or -1.
int KeyOf(int device) {
  static const auto keys = [] {
    const bool wanted =
        std::getenv("ANYSHARD_EMULATOR_NO_PROTECTION_KEYS") == nullptr;
    std::array<int, 8> all;
    for (int& key : all) key = wanted ? pkey_alloc(0, PKEY_DISABLE_ACCESS) : -1;
    return all;
  }();
  return device < std::ssize(keys) ? keys[device] : -1;
}

void Release(const Allocation& allocation) {
  const Pages pages(allocation);
  Unpoison(pages.address, allocation.address - pages.address);
  std::byte* tail = allocation.address + allocation.bytes / 8 * 8;
  Unpoison(tail, pages.address + pages.bytes - tail);
  mmap(pages.address, pages.bytes, PROT_NONE, kReserved | MAP_FIXED, -1, 0);
}

}  // namespace

AddressSpace::Access::Access(AddressSpace& space, int device)
    : space_(space), device_(device) {
  if (const int key = KeyOf(device); key >= 0) {
    rights_ = pkey_get(key);
    pkey_set(key, 0);
  } else {
    space_.CountAccess(device, 1);
  }
}

AddressSpace::Access::~Access() {
  if (const int key = KeyOf(device_); key >= 0) {
    pkey_set(key, rights_);
  } else {
    space_.CountAccess(device_, -1);
  }
}

AddressSpace::~AddressSpace() {
  for (const auto& [end, allocation] : allocations_) Release(allocation);
}

void* AddressSpace::Allocate(size_t bytes, int device) {
  const size_t page_bytes = Pages::BytesFor(bytes);
  if (page_bytes < bytes || page_bytes > SIZE_MAX / 2) return nullptr;
  void* mapping = mmap(nullptr, page_bytes + 2 * kGuardBytes, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  std::byte* begin = static_cast<std::byte*>(mapping) + kGuardBytes;
  std::byte* end = begin + page_bytes;
  if (mprotect(begin, page_bytes, kReadWrite) != 0) {
    munmap(mapping, page_bytes + 2 * kGuardBytes);
    return nullptr;
  }
  madvise(begin, page_bytes, MADV_HUGEPAGE);
  const Allocation allocation = {end - RoundUp(bytes, kAlignment), bytes,
                                 device};
  FillWithGarbage(begin, page_bytes);
  Poison(begin, allocation.address - begin);
  Poison(allocation.address + bytes, end - (allocation.address + bytes));

  const std::lock_guard lock(mutex_);
  if (device != Allocation::kPinned) {
    if (const int key = KeyOf(device); key >= 0) {
      pkey_mprotect(begin, page_bytes, kReadWrite, key);
    } else if (accesses_[device] == 0) {
      mprotect(begin, page_bytes, PROT_NONE);
    }
  }
  allocations_.emplace(Pages(allocation).guard_end(), allocation);
  return allocation.address;
}

void AddressSpace::Free(const Allocation& allocation) {
  const std::lock_guard lock(mutex_);
  allocations_.erase(Pages(allocation).guard_end());
  Release(allocation);
}

std::optional<Allocation> AddressSpace::Find(const void* address) {
  const std::lock_guard lock(mutex_);
  const auto place = reinterpret_cast<uintptr_t>(address);
  const auto found = allocations_.upper_bound(place);
  if (found == allocations_.end() || place < Pages(found->second).guard_begin())
    return std::nullopt;
  return found->second;
}

void AddressSpace::CountAccess(int device, int change) {
  const std::lock_guard lock(mutex_);
  const bool was_open = accesses_[device] > 0;
  const bool open = (accesses_[device] += change) > 0;
  if (open == was_open) return;
  for (const auto& [end, allocation] : allocations_) {
    const Pages pages(allocation);
    if (allocation.device == device)
      mprotect(pages.address, pages.bytes, open ? kReadWrite : PROT_NONE);
  }
}

}  // namespace anyshard::emulator
