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
  const Prefix one_page = pool.Publish(first, kStart, PageOf(1));
  const Prefix two_pages = pool.Publish(second, one_page, PageOf(2));

  const auto hit = pool.Find(one_page, PageOf(2));
  ASSERT_TRUE(hit);
  EXPECT_EQ(hit->page, second);
  EXPECT_EQ(hit->prefix, two_pages);
  auto almost = PageOf(1);
  almost.back() = 2;
  EXPECT_FALSE(pool.Find(kStart, almost));
  EXPECT_FALSE(pool.Find(kStart, PageOf(2)));
  EXPECT_FALSE(pool.Find(EmptyPrefix("salt"), PageOf(1)));
}

TEST(PagePoolTest, SecondCopyOfAPrefixIsNotKept) {
  PagePool pool(4, 4);
  const PageId first = pool.Take();
  const PageId copy = pool.Take();
  const Prefix prefix = pool.Publish(first, kStart, PageOf(1));
  EXPECT_EQ(pool.Publish(copy, kStart, PageOf(1)), prefix);
  pool.Release(copy);
  EXPECT_EQ(pool.cached(), 0);
  pool.Release(first);
  EXPECT_EQ(pool.cached(), 1);
  EXPECT_EQ(pool.Find(kStart, PageOf(1)).value().page, first);
}

TEST(PagePoolTest, EvictsThePrefixThatWasUsedLeastRecently) {
  PagePool pool(3, 3);
  std::array<PageId, 3> pages;
  for (int i = 0; i < 3; ++i) {
    pages[i] = pool.Take();
    pool.Publish(pages[i], kStart, PageOf(i));
    pool.Release(pages[i]);
  }
  EXPECT_EQ(pool.available(), 3);
  pool.Retain(pages[0]);
  pool.Release(pages[0]);

  EXPECT_EQ(pool.Take(), pages[1]);
  EXPECT_FALSE(pool.Find(kStart, PageOf(1)));
  EXPECT_TRUE(pool.Find(kStart, PageOf(0)));
  EXPECT_TRUE(pool.Find(kStart, PageOf(2)));
}

TEST(PagePoolTest, ReusedPageDoesNotInheritTheContinuationOfItsOldTokens) {
  PagePool pool(2, 2);
  const PageId first = pool.Take();
  pool.Publish(pool.Take(), pool.Publish(first, kStart, PageOf(1)), PageOf(2));
  pool.Release(first);
  ASSERT_EQ(pool.Take(), first);
  EXPECT_FALSE(pool.Find(pool.Publish(first, kStart, PageOf(3)), PageOf(2)));
}

TEST(PagePoolTest, OldPrefixesDoNotCommitTheWholeCache) {
  constexpr int kMaxCached = 4;
  PagePool pool(1000, kMaxCached);
  for (int i = 0; i < 100; ++i) {
    const PageId page = pool.Take();
    EXPECT_LE(page, kMaxCached);
    pool.Publish(page, kStart, PageOf(i));
    pool.Release(page);
  }
  EXPECT_GE(pool.cached(), kMaxCached);
}

}  // namespace
}  // namespace anyshard::scheduler
