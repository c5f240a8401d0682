#include "coordinator/engine/adapter_slots.h"

#include "absl/strings/str_cat.h"
#include "tests/support/status_matchers.h"

namespace anyshard::engine {
namespace {

using ::testing::ElementsAre;

constexpr std::optional<int> kWaits;

weights::AdapterRef Named(const std::string& name) {
  weights::Adapter adapter{.name = name};
  adapter.source.set_folder(name);
  return std::make_shared<weights::Adapter>(adapter);
}

// Two slots on one rank, holding a and b, of which b was loaded last.
class AdapterSlotsTest : public testing::Test {
 protected:
  AdapterSlotsTest() {
    for (const weights::AdapterRef& adapter : {a_, b_, c_})
      slots_.Preload(adapter);
    EXPECT_THAT(Obey(), ElementsAre("a in 0", "b in 1"));
    Assign({});
  }

  std::vector<std::optional<int>> Assign(
      const std::vector<weights::AdapterRef>& wanted) {
    return slots_.Assign(wanted);
  }

  std::vector<std::string> Obey() {
    std::vector<std::string> done;
    for (const v1::CoordinatorMessage& order : slots_.TakeOrders()) {
      if (order.has_unload_adapter()) {
        done.push_back(absl::StrCat("free ", order.unload_adapter().slot()));
        continue;
      }
      const v1::LoadAdapter& load = order.load_adapter();
      done.push_back(absl::StrCat(load.source().folder(), " in ", load.slot()));
      EXPECT_OK(slots_.OnLoaded(load.slot(), ""));
    }
    return done;
  }

  weights::AdapterRef a_ = Named("a"), b_ = Named("b"), c_ = Named("c");
  AdapterSlots slots_{2, 1};
};

TEST_F(AdapterSlotsTest, LeastRecentlyUsedGoesFirst) {
  slots_.Use(0);
  slots_.Release(0);
  EXPECT_THAT(Assign({c_}), ElementsAre(kWaits));
  EXPECT_THAT(Obey(), ElementsAre("free 1", "c in 1"));
  EXPECT_THAT(Assign({c_}), ElementsAre(1));
}

TEST_F(AdapterSlotsTest, OneBusySlotIsClosedToLessUrgentSequences) {
  slots_.Use(0);
  slots_.Use(1);
  EXPECT_THAT(Assign({c_, a_, b_}), ElementsAre(kWaits, kWaits, 1));
  EXPECT_THAT(Assign({a_, c_, b_}), ElementsAre(0, kWaits, kWaits));
  EXPECT_THAT(Obey(), ElementsAre());
  slots_.Release(0);
  Assign({c_, a_});
  EXPECT_THAT(Obey(), ElementsAre("free 0", "c in 0"));
}

TEST_F(AdapterSlotsTest, NewVersionClosesOnlyItsPredecessor) {
  slots_.Use(0);
  slots_.Use(1);
  EXPECT_THAT(Assign({Named("b"), a_}), ElementsAre(kWaits, 0));
}

TEST_F(AdapterSlotsTest, WhatWasJustLoadedIsUsedBeforeItGoes) {
  slots_.Use(1);
  Assign({c_});
  Obey();
  EXPECT_THAT(Assign({a_, c_}), ElementsAre(kWaits, 0));
}

TEST_F(AdapterSlotsTest, ForgottenAdapterGoesAfterItsLastSequence) {
  slots_.Use(0);
  a_ = nullptr;
  Assign({});
  EXPECT_THAT(Obey(), ElementsAre());
  slots_.Release(0);
  Assign({});
  EXPECT_THAT(Obey(), ElementsAre("free 0"));
}

TEST_F(AdapterSlotsTest, RefusesAnAnswerThatIsNotDue) {
  for (const int slot : {-1, 0, 2})
    EXPECT_THAT(slots_.OnLoaded(slot, ""), FailsWith("not told to"));
}

}  // namespace
}  // namespace anyshard::engine
