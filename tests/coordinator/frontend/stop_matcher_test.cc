#include "coordinator/frontend/stop_matcher.h"

#include <random>

#include "gtest/gtest.h"

namespace anyshard::frontend {
namespace {

TEST(StopMatcherTest, HoldsBackOnlyWhatMayBeginAStopString) {
  StopMatcher matcher({"END", "éé"}, /*include_stop=*/false);
  EXPECT_EQ(matcher.Push("the EN", true), "the ");
  EXPECT_EQ(matcher.Push("Eé", true), "ENE");
  EXPECT_EQ(matcher.Push("è", true), "éè");  // Its first byte is that of é.
  EXPECT_EQ(matcher.Push("E", true), "");
  EXPECT_EQ(matcher.Finish(), "E");
  EXPECT_EQ(matcher.match(), nullptr);
}

TEST(StopMatcherTest, AStringPassedOverMayBeginTheOneThatCounts) {
  StopMatcher matcher({"aa"}, /*include_stop=*/false);
  EXPECT_EQ(matcher.Push("baa", false), "ba");
  EXPECT_EQ(matcher.Push("ab", true), "");
  ASSERT_NE(matcher.match(), nullptr);
}

TEST(StopMatcherTest, AgreesWithAPlainSearchHoweverTheTextIsCut) {
  std::mt19937 random(1);
  const auto word = [&](size_t size) {
    std::string text(size, 'a');
    for (char& c : text) c = "aab"[random() % 3];
    return text;
  };
  int matches = 0;
  constexpr int kTrials = 3000;
  for (int trial = 0; trial < kTrials; ++trial) {
    const std::string text = word(30);
    const std::vector<std::string> stops = {word(3 + random() % 8),
                                            word(3 + random() % 8)};
    const bool include = trial % 2 == 0;
    std::string expected = text;
    std::string found;
    for (size_t end = 1; end <= text.size() && found.empty(); ++end) {
      for (const std::string& stop : stops) {
        if (!text.substr(0, end).ends_with(stop) || stop.size() < found.size())
          continue;
        found = stop;
        expected = text.substr(0, include ? end : end - stop.size());
      }
    }

    StopMatcher matcher(stops, include);
    std::string got;
    for (size_t at = 0; at < text.size() && matcher.match() == nullptr;) {
      const std::string piece = text.substr(at, random() % 5);
      got += matcher.Push(piece, true);
      at += piece.size();
    }
    got += matcher.Finish();
    ASSERT_EQ(got, expected) << text << " " << stops[0] << " " << stops[1];
    ASSERT_EQ(matcher.match() == nullptr ? "" : *matcher.match(), found);
    matches += found.empty() ? 0 : 1;
  }
  EXPECT_GT(matches, 0);
  EXPECT_LT(matches, kTrials);
}

}  // namespace
}  // namespace anyshard::frontend
