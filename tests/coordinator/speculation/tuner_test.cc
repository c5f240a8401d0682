// The tuner against made-up machines, whose best draft is found by trying all.

#include "coordinator/speculation/tuner.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "common/base/random.h"
#include "coordinator/speculation/drafter.h"
#include "gtest/gtest.h"

namespace anyshard::speculation {
namespace {

constexpr int kMost = 15;

struct Machine {
  std::function<double(int tokens)> seconds;
  double drafter_pass = 0;
};

const Machine kCpu = {[](int tokens) { return std::hypot(8, 2 * tokens); }};
const Machine kSlowLink = {[](int tokens) { return 100 + tokens; }};
// Each token reads other experts.
const Machine kMixture = {[](int tokens) { return 1 + 4 * tokens; }};

std::vector<double> Chances(double chance, int count = kMost) {
  return ChancesOf(Draft(count, {.chance = chance}));
}

double Rate(const Machine& machine, int streams, double chance, int length) {
  const std::vector<double> chances = Chances(chance, length);
  return streams * (1 + std::reduce(chances.begin(), chances.end())) /
         (machine.seconds(streams * (1 + length)) +
          length * machine.drafter_pass);
}

// The length that it settles on. Steps are noisy, and slow down as they go.
// Every third has nothing to guess.
int Tune(Tuner& tuner, const Machine& machine, int streams, double chance) {
  int length = 0;
  for (int step = 0; step < 600; ++step) {
    const std::vector chances(streams, Chances(chance, step % 3 ? kMost : 0));
    const std::vector<int> lengths =
        tuner.Choose(chances, {.tokens = streams,
                               .room = 512 - streams,
                               .needs_drafter = machine.drafter_pass > 0});
    const int tokens = streams + std::reduce(lengths.begin(), lengths.end());
    const double factor = (1 + step / 300.0) *
                          (0.9 + static_cast<double>(Mix64(step) % 20) / 100);
    length = std::ranges::max(lengths);
    tuner.Observe({.tokens = tokens,
                   .seconds = factor * machine.seconds(tokens),
                   .drafter_passes = machine.drafter_pass > 0 ? length : 0,
                   .drafter_seconds = factor * length * machine.drafter_pass});
  }
  return length;
}

TEST(TunerTest, ComesCloseToTheBestLength) {
  const Machine machines[] = {
      kCpu, kSlowLink, kMixture, {kCpu.seconds, 0.4}, {kCpu.seconds, 9}};
  for (const Machine& machine : machines) {
    for (const int streams : {1, 4, 16}) {
      for (const double chance : {0.1, 0.5, 0.8, 0.97}) {
        double best = 0;
        for (int length = 0; length <= kMost; ++length)
          best = std::max(best, Rate(machine, streams, chance, length));
        Tuner tuner;
        const int length = Tune(tuner, machine, streams, chance);
        EXPECT_GT(Rate(machine, streams, chance, length), 0.85 * best)
            << "machine " << &machine - machines << ", " << streams
            << " streams, chance " << chance << ", length " << length;
      }
    }
  }
}

TEST(TunerTest, GuessesNothingUnderLoad) {
  Tuner tuner;
  EXPECT_GT(Tune(tuner, kCpu, 1, 0.8), 1);
  EXPECT_EQ(Tune(tuner, kCpu, 64, 0.8), 0);
  EXPECT_GT(Tune(tuner, kCpu, 1, 0.8), 1);
}

TEST(TunerTest, GivesItsRoomToTheLikeliestGuesses) {
  const std::vector<double> chances[] = {{0.6, 0.5}, {0.99, 0.9, 0.8}, {0.95}};
  EXPECT_EQ(Tuner().Choose(chances, {.tokens = 3, .room = 3}),
            (std::vector{0, 2, 1}));
}

}  // namespace
}  // namespace anyshard::speculation
