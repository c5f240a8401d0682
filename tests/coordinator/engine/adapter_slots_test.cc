#include "coordinator/engine/adapter_slots.h"

#include "absl/strings/str_cat.h"
#include "tests/support/status_matchers.h"

namespace anyshard {
namespace {

using ::testing::ElementsAre;

constexpr std::optional<int> kWaits;

AdapterRef Named(const std::string& name) {
  Adapter adapter{.name = name};
  adapter.source.set_folder(name);
  return std::make_shared<Adapter>(adapter);
}

// Two places on one rank, holding a and b, of which b was loaded last.
class AdapterPlacesTest : public testing::Test {
 protected:
  AdapterPlacesTest() {
    for (const AdapterRef& adapter : {a_, b_, c_}) places_.Preload(adapter);
    EXPECT_THAT(Obey(), ElementsAre("a in 0", "b in 1"));
    Assign({});
  }

  std::vector<std::optional<int>> Assign(
      const std::vector<AdapterRef>& wanted) {
    return places_.Assign(wanted);
  }

  std::vector<std::string> Obey() {
    std::vector<std::string> done;
    for (const v1::CoordinatorMessage& order : places_.TakeOrders()) {
      if (order.has_unload_adapter()) {
        done.push_back(absl::StrCat("free ", order.unload_adapter().place()));
        continue;
      }
      const v1::LoadAdapter& load = order.load_adapter();
      done.push_back(
          absl::StrCat(load.source().folder(), " in ", load.place()));
      EXPECT_OK(places_.OnLoaded(load.place(), ""));
    }
    return done;
  }

  AdapterRef a_ = Named("a"), b_ = Named("b"), c_ = Named("c");
  AdapterPlaces places_{2, 1};
};

TEST_F(AdapterPlacesTest, LeastRecentlyUsedGoesFirst) {
  places_.Use(0);
  places_.Release(0);
  EXPECT_THAT(Assign({c_}), ElementsAre(kWaits));
  EXPECT_THAT(Obey(), ElementsAre("free 1", "c in 1"));
  EXPECT_THAT(Assign({c_}), ElementsAre(1));
}

TEST_F(AdapterPlacesTest, OneBusyPlaceIsClosedToLessUrgentSequences) {
  places_.Use(0);
  places_.Use(1);
  EXPECT_THAT(Assign({c_, a_, b_}), ElementsAre(kWaits, kWaits, 1));
  EXPECT_THAT(Assign({a_, c_, b_}), ElementsAre(0, kWaits, kWaits));
  EXPECT_THAT(Obey(), ElementsAre());
  places_.Release(0);
  Assign({c_, a_});
  EXPECT_THAT(Obey(), ElementsAre("free 0", "c in 0"));
}

TEST_F(AdapterPlacesTest, NewVersionClosesOnlyItsPredecessor) {
  places_.Use(0);
  places_.Use(1);
  EXPECT_THAT(Assign({Named("b"), a_}), ElementsAre(kWaits, 0));
}

TEST_F(AdapterPlacesTest, WhatWasJustLoadedIsUsedBeforeItGoes) {
  places_.Use(1);
  Assign({c_});
  Obey();
  EXPECT_THAT(Assign({a_, c_}), ElementsAre(kWaits, 0));
}

TEST_F(AdapterPlacesTest, ForgottenAdapterGoesAfterItsLastSequence) {
  places_.Use(0);
  a_ = nullptr;
  Assign({});
  EXPECT_THAT(Obey(), ElementsAre());
  places_.Release(0);
  Assign({});
  EXPECT_THAT(Obey(), ElementsAre("free 0"));
}

TEST_F(AdapterPlacesTest, RefusesAnAnswerThatIsNotDue) {
  for (const int place : {-1, 0, 2})
    EXPECT_THAT(places_.OnLoaded(place, ""), FailsWith("not told to"));
}

}  // namespace
}  // namespace anyshard
