#include <vector>

#include "common/base/random.h"
#include "coordinator/speculation/lookup.h"
#include "coordinator/speculation/relay.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace anyshard::speculation {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using Tokens = std::vector<int32_t>;

Tokens Guesses(Drafter& drafter, const Tokens& tokens, int most) {
  Tokens guesses;
  for (const Guess& guess : drafter.Continue(tokens, most))
    guesses.push_back(guess.token);
  return guesses;
}

Tokens LookUp(const Tokens& tokens, int most) {
  Lookup lookup;
  return Guesses(lookup, tokens, most);
}

TEST(LookupTest, GoesOnAsAfterTheLongestMatch) {
  EXPECT_THAT(LookUp({1, 2, 3, 4, 5, 6, 9, 3, 4, 7, 8, 1, 2, 3, 4}, 2),
              ElementsAre(5, 6));
  EXPECT_THAT(LookUp({1, 2, 3, 4, 5, 6, 9, 3, 4, 7, 8, 3, 4}, 2),
              ElementsAre(7, 8));
}

TEST(LookupTest, NeedsTwoTokensToMatch) {
  EXPECT_THAT(LookUp({1}, 4), IsEmpty());
  EXPECT_THAT(LookUp({1, 2, 3, 2}, 4), IsEmpty());
}

TEST(LookupTest, DoesNotMatchItselfWhereHashesCollide) {
  // The last two tokens have the hash of all four.
  EXPECT_THAT(LookUp({18553, 39634, 2000, 1000}, 4), IsEmpty());
}

TEST(LookupTest, RepeatsAPeriodBeyondTheEnd) {
  EXPECT_THAT(LookUp({9, 1, 2, 3, 1, 2}, 7), ElementsAre(3, 1, 2, 3, 1, 2, 3));
}

TEST(LookupTest, FollowsAnEditedCopyOfALongText) {
  Tokens text(20'000);
  for (size_t i = 0; i < text.size(); ++i)
    text[i] = static_cast<int32_t>(Mix64(i) % 50'000);
  Lookup lookup;
  Tokens tokens = text;
  int right = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const int32_t next = i % 100 == 99 ? 50'000 + text[i] : text[i];
    right += Guesses(lookup, tokens, 1) == Tokens{next};
    tokens.push_back(next);
  }
  // An edit costs its own token, and at least the two that find the place
  // again.
  EXPECT_GT(right, 0.95 * 20'000);
}

TEST(LookupTest, LosesFaithInMatchesThatDoNotGoOn) {
  Lookup lookup;
  Tokens tokens = {1, 2, 3, 1, 2};
  const double at_first = lookup.Continue(tokens, 1).at(0).chance;
  for (int32_t other = 10; other < 40; ++other)
    tokens.insert(tokens.end(), {other, 1, 2});
  EXPECT_LT(lookup.Continue(tokens, 1).at(0).chance, at_first / 4);
}

TEST(RelayTest, GivesWhatIsLeftOfItsGuessesWhileTheyAreRight) {
  Relay relay(0.5);
  relay.Offer(Tokens{7}, 2, {1, 2, 3, 4});
  EXPECT_THAT(Guesses(relay, {7}, 9), IsEmpty());
  EXPECT_THAT(Guesses(relay, {7, 8}, 3), ElementsAre(1, 2, 3));
  EXPECT_THAT(Guesses(relay, {7, 8, 1}, 9), ElementsAre(2, 3, 4));
  EXPECT_THAT(Guesses(relay, {7, 8, 1, 5}, 9), IsEmpty());
}

TEST(RelayTest, ChecksGuessesThatComeLate) {
  Relay relay(0.5);
  relay.Offer(Tokens{7, 1}, 1, {1, 2});
  EXPECT_THAT(Guesses(relay, {7, 1}, 9), ElementsAre(2));
  relay.Offer(Tokens{7, 1}, 1, {3, 4});
  EXPECT_THAT(Guesses(relay, {7, 1}, 9), IsEmpty());
}

TEST(RelayTest, GivesUpOnABadSourceButNotForGood) {
  Relay relay(0.7);
  Tokens tokens = {0};
  for (; tokens.size() < 50; tokens.push_back(0))
    relay.Offer(tokens, static_cast<int>(tokens.size()), {1});
  EXPECT_LT(relay.chance(), 0.1);
  tokens.resize(300);
  relay.Continue(tokens, 1);
  EXPECT_GT(relay.chance(), 0.6);
}

}  // namespace
}  // namespace anyshard::speculation
