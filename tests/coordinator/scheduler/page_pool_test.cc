#include "coordinator/scheduler/page_pool.h"

#include <array>
#include <set>

#include "gtest/gtest.h"

namespace anyshard::scheduler {
namespace {

std::array<int32_t, model::kPageTokens> PageOf(int32_t token) {
  std::array<int32_t, model::kPageTokens> tokens;
  tokens.fill(token);
  return tokens;
}

const Prefix kStart = EmptyPrefix("");

Prefix After(const Prefix& before, int32_t token) {
  return Extend(before, PageOf(token));
}

Prefix Publish(PagePool& pool, PageId page, const Prefix& before,
               int32_t token) {
  pool.Publish(page, before, After(before, token));
  return After(before, token);
}

TEST(PagePoolTest, HandsOutEachPageOnce) {
  PagePool pool(5, 5);
  std::set<PageId> pages;
  while (pool.available() > 0) pages.insert(pool.Take());
  EXPECT_EQ(pages, (std::set<PageId>{0, 1, 2, 3, 4}));
  EXPECT_EQ(pool.in_use(), 5);
}

TEST(PagePoolTest, SharedPageIsFreedByItsLastHolder) {
  PagePool pool(2, 2);
  const PageId page = pool.Take();
  pool.Retain(page);
  EXPECT_EQ(pool.in_use(), 1);
  pool.Release(page);
  EXPECT_TRUE(pool.IsInUse(page));
  pool.Release(page);
  EXPECT_FALSE(pool.IsInUse(page));
  EXPECT_EQ(pool.available(), 2);
  EXPECT_EQ(pool.Take(), page) << "its memory is committed already";
}

TEST(PagePoolTest, FindsAPageOnlyByItsTokensAndAllBeforeThem) {
  PagePool pool(4, 4);
  const PageId first = pool.Take();
  const PageId second = pool.Take();
  const Prefix one_page = Publish(pool, first, kStart, 1);
  const Prefix two_pages = Publish(pool, second, one_page, 2);

  EXPECT_EQ(pool.Find(two_pages), second);
  auto almost = PageOf(1);
  almost.back() = 2;
  EXPECT_FALSE(pool.Find(Extend(kStart, almost)));
  EXPECT_FALSE(pool.Find(After(kStart, 2)));
  EXPECT_FALSE(pool.Find(After(EmptyPrefix("salt"), 1)));
}

TEST(PagePoolTest, SecondCopyOfAPrefixIsNotKept) {
  PagePool pool(4, 4);
  const PageId first = pool.Take();
  const PageId copy = pool.Take();
  const Prefix prefix = Publish(pool, first, kStart, 1);
  EXPECT_EQ(Publish(pool, copy, kStart, 1), prefix);
  pool.Release(copy);
  EXPECT_EQ(pool.cached(), 0);
  pool.Release(first);
  EXPECT_EQ(pool.cached(), 1);
  EXPECT_EQ(pool.Find(After(kStart, 1)), first);
}

TEST(PagePoolTest, EvictsThePrefixThatWasUsedLeastRecently) {
  PagePool pool(3, 3);
  std::array<PageId, 3> pages;
  for (int i = 0; i < 3; ++i) {
    pages[i] = pool.Take();
    Publish(pool, pages[i], kStart, i);
    pool.Release(pages[i]);
  }
  EXPECT_EQ(pool.available(), 3);
  pool.Retain(pages[0]);
  pool.Release(pages[0]);

  EXPECT_EQ(pool.Take(), pages[1]);
  EXPECT_FALSE(pool.Find(After(kStart, 1)));
  EXPECT_TRUE(pool.Find(After(kStart, 0)));
  EXPECT_TRUE(pool.Find(After(kStart, 2)));
}

TEST(PagePoolTest, ReusedPageDoesNotInheritTheContinuationOfItsOldTokens) {
  PagePool pool(2, 2);
  const PageId first = pool.Take();
  Publish(pool, pool.Take(), Publish(pool, first, kStart, 1), 2);
  pool.Release(first);
  ASSERT_EQ(pool.Take(), first);
  EXPECT_FALSE(pool.Find(After(Publish(pool, first, kStart, 3), 2)));
}

TEST(PagePoolTest, OldPrefixesDoNotCommitTheWholeCache) {
  constexpr int kMaxCached = 4;
  PagePool pool(1000, kMaxCached);
  for (int i = 0; i < 100; ++i) {
    const PageId page = pool.Take();
    EXPECT_LE(page, kMaxCached);
    Publish(pool, page, kStart, i);
    pool.Release(page);
  }
  EXPECT_GE(pool.cached(), kMaxCached);
}

}  // namespace
}  // namespace anyshard::scheduler
