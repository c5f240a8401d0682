// Adapters come and go while the weights stay, so the arena must reuse memory.

#include "kernels/cpu/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <random>
#include <span>
#include <vector>

#include "gtest/gtest.h"

namespace anyshard::cpu {
namespace {

struct Filled {
  std::unique_ptr<Buffer> buffer;
  std::span<uint8_t> bytes;
  uint8_t value;

  bool Holds(uint8_t expected) const {
    return std::count(bytes.begin(), bytes.end(), expected) ==
           std::ssize(bytes);
  }
};

Filled Fill(Arena& arena, int64_t size, uint8_t value) {
  Filled filled{.buffer = *arena.Allocate(size), .value = value};
  filled.bytes =
      std::span(static_cast<uint8_t*>(filled.buffer->address()), size);
  EXPECT_TRUE(filled.Holds(0));
  std::fill(filled.bytes.begin(), filled.bytes.end(), value);
  return filled;
}

TEST(ArenaTest, ReusedMemoryIsZeroAndItsNeighboursAreKept) {
  Arena arena;
  const Filled first = Fill(arena, 100, 1);
  std::mt19937 random(1);
  constexpr int kLargest = 20'000;
  std::vector<Filled> live(20);
  for (int round = 0; round < 1000; ++round) {
    Filled& slot = live[random() % live.size()];
    ASSERT_TRUE(slot.Holds(slot.value));
    slot = {};
    slot =
        Fill(arena, static_cast<int64_t>(random() % kLargest), 1 + round % 255);
    ASSERT_LT(slot.bytes.data() - first.bytes.data(),
              2 * std::ssize(live) * kLargest);
  }
  EXPECT_TRUE(first.Holds(1));
}

TEST(ArenaTest, PagesReturnOnceAllTheirBuffersAreGone) {
  Arena arena;
  const int64_t page = getpagesize();
  std::vector<unsigned char> pages(16);
  std::vector<Filled> small(pages.size() * 8);
  for (Filled& filled : small) filled = Fill(arena, page / 8, 1);
  const Filled last = Fill(arena, 100, 2);
  void* start = small.front().bytes.data();
  const auto resident = [&] {
    EXPECT_EQ(mincore(start, pages.size() * page, pages.data()), 0);
    return std::count_if(pages.begin(), pages.end(),
                         [](int flags) { return (flags & 1) != 0; });
  };
  EXPECT_EQ(resident(), std::ssize(pages));
  small.clear();
  EXPECT_EQ(resident(), 0);
  EXPECT_TRUE(last.Holds(2));
}

TEST(ArenaTest, CommittingMakesPagesResidentAndChangesNone) {
  Arena arena;
  const int64_t page = getpagesize();
  // Far enough from the start not to share a huge page with it.
  constexpr int64_t kBytes = 16 << 20;
  const std::unique_ptr<Buffer> buffer = *arena.Allocate(kBytes);
  const std::span memory(static_cast<std::byte*>(buffer->address()), kBytes);
  constexpr int kPopulateForWriting = 23;
  if (madvise(memory.data(), 0, kPopulateForWriting) != 0)
    GTEST_SKIP() << "this kernel has no MADV_POPULATE_WRITE";
  memory[5] = std::byte{7};
  std::vector<unsigned char> pages(kBytes / page);
  const auto resident = [&] {
    EXPECT_EQ(mincore(memory.data(), kBytes, pages.data()), 0);
    return std::ranges::count_if(pages, [](int flags) { return flags & 1; });
  };
  ASSERT_LT(resident(), std::ssize(pages));
  CommitPages(memory.subspan(3));
  EXPECT_EQ(resident(), std::ssize(pages));
  EXPECT_EQ(memory[5], std::byte{7});
  EXPECT_EQ(std::ranges::count(memory, std::byte{0}), kBytes - 1);
}

}  // namespace
}  // namespace anyshard::cpu
