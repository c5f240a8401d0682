#include "coordinator/frontend/choice.h"

#include "coordinator/text/chat/conversation.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace anyshard::frontend {
namespace {

constexpr absl::string_view kTokenizer = R"({
  "added_tokens": [{"content": "[THINK]", "special": true},
                   {"content": "[/THINK]", "special": true},
                   {"content": "[TOOL_CALLS]", "special": true},
                   {"content": "[ARGS]", "special": true},
                   {"content": "<pad>", "special": true},
                   {"content": "</s>", "special": true}],
  "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
  "decoder": {"type": "ByteLevel"},
  "model": {"vocab": {"a": 0, "b": 1, "f": 2, "{": 3, "}": 4, "Ã": 5, "©": 6}, "merges": []}})";
constexpr absl::string_view kToolRequest =
    R"({"messages": [], "tools": [{"type": "function", "function": {"name": "f"}}]})";

class ChoiceTest : public testing::Test {
 protected:
  ChoiceTest() {
    model_.tokenizer = text::Tokenizer::FromJson(kTokenizer);
    model_.generation.stop_ids = {*model_.tokenizer.value()->IdOf("</s>")};
  }

  Choice Make(bool chat) {
    std::vector<std::optional<chat::OutputParser>> parsers(1);
    if (chat) {
      parsers[0].emplace(chat::OutputFormat{chat::ReasoningFormat::kMistral,
                                            chat::ToolCallFormat::kMistral},
                         chat::ParseConversation(kToolRequest).value(), "a");
    }
    const std::vector<int32_t> prompt = {0, 1, 2};
    return std::move(
        Choice::MakeAll(request_, prompt, model_, std::move(parsers))[0]);
  }

  // Joins the messages for a sequence that spells `text` and ends so.
  v1::GenerateResponse Run(absl::string_view text, v1::FinishReason finish,
                           bool chat = false) {
    Choice choice = Make(chat);
    const std::vector<int32_t> ids =
        model_.tokenizer.value()->Encode(text, false).value();
    v1::GenerateResponse all;
    for (size_t i = 0; i < ids.size() && !choice.finished(); ++i) {
      v1::GenerateResponse next =
          choice
              .Take({.token = ids[i],
                     .finish = i + 1 == ids.size()
                                   ? finish
                                   : v1::FINISH_REASON_UNSPECIFIED})
              .value();
      next.set_text(all.text() + next.text());
      next.set_reasoning(all.reasoning() + next.reasoning());
      all.MergeFrom(next);
    }
    return all;
  }

  weights::ServedModel model_;
  v1::GenerateRequest request_;
};

TEST_F(ChoiceTest, SpecialTokensThatAreMarkersReachTheParser) {
  const v1::GenerateResponse all =
      Run("[THINK]a[/THINK]b<pad>[TOOL_CALLS]f[ARGS]{}</s>",
          v1::FINISH_REASON_STOP, /*chat=*/true);
  EXPECT_EQ(all.reasoning(), "a");
  EXPECT_EQ(all.text(), "b");
  ASSERT_FALSE(all.tool_calls().empty());
  EXPECT_EQ(all.tool_calls(0).name(), "f");
  std::string arguments;
  for (const v1::ToolCallDelta& call : all.tool_calls())
    arguments += call.arguments();
  EXPECT_EQ(arguments, "{}");
  EXPECT_EQ(all.finish_reason(), v1::FINISH_REASON_TOOL_CALLS);
  EXPECT_EQ(all.stopped_by_case(), v1::GenerateResponse::STOPPED_BY_NOT_SET);
}

TEST_F(ChoiceTest, ACallThatIsCutOffEndsWithLength) {
  const v1::GenerateResponse all =
      Run("[TOOL_CALLS]f[ARGS]{", v1::FINISH_REASON_LENGTH, /*chat=*/true);
  EXPECT_FALSE(all.tool_calls().empty());
  EXPECT_EQ(all.finish_reason(), v1::FINISH_REASON_LENGTH);
}

TEST_F(ChoiceTest, AStopStringInsideACallDoesNotCompleteIt) {
  request_.add_stop("b");
  const auto finish = [&](absl::string_view text) {
    return Run(text, v1::FINISH_REASON_LENGTH, /*chat=*/true).finish_reason();
  };
  EXPECT_EQ(finish("[TOOL_CALLS]f[ARGS]{ab}"), v1::FINISH_REASON_STOP);
  EXPECT_EQ(finish("[TOOL_CALLS]f[ARGS]{}ba"), v1::FINISH_REASON_TOOL_CALLS);
}

TEST_F(ChoiceTest, SpecialTokensAndTheStopShowOnlyIfAskedFor) {
  const auto text = [&] {
    return Run("[THINK]a</s>", v1::FINISH_REASON_STOP).text();
  };
  EXPECT_EQ(text(), "a");
  request_.set_keep_special_tokens(true);
  EXPECT_EQ(text(), "[THINK]a");
  request_.set_include_stop_in_output(true);
  EXPECT_EQ(text(), "[THINK]a</s>");
}

TEST_F(ChoiceTest, StopStringsCountAfterTheMinimum) {
  request_.add_stop("ab");
  request_.set_min_tokens(2);
  const v1::GenerateResponse all = Run("abfabff", v1::FINISH_REASON_LENGTH);
  EXPECT_EQ(all.text(), "abf");
  EXPECT_EQ(all.stop_string(), "ab");
  EXPECT_EQ(all.usage().completion_tokens(), 5);
  EXPECT_EQ(Run("ffab", v1::FINISH_REASON_LENGTH).finish_reason(),
            v1::FINISH_REASON_STOP);
  EXPECT_EQ(Run("ffa", v1::FINISH_REASON_LENGTH).text(), "ffa");
}

TEST_F(ChoiceTest, AStopStringMaySpellASpecialToken) {
  const auto text = [&](const std::string& stop) {
    request_.clear_stop();
    request_.add_stop(stop);
    return Run("a<pad>fb<pad>af", v1::FINISH_REASON_LENGTH).text();
  };
  EXPECT_EQ(text("<pad>"), "a");
  EXPECT_EQ(text("<pad>a"), "afb");
  EXPECT_EQ(text("b<pad>"), "af");
  EXPECT_EQ(text("pad"), "afbaf");
  EXPECT_EQ(text("ba"), "af");
  request_.set_include_stop_in_output(true);
  EXPECT_EQ(text("<pad>"), "a<pad>");
}

TEST_F(ChoiceTest, ThePromptsScoresAllComeInTheFirstMessage) {
  request_.set_return_prompt_token_ids(true);
  Choice choice = Make(/*chat=*/false);
  EXPECT_FALSE(choice.Take({.prompt_scores = std::vector<v1::ScoredToken>(1)}));
  const v1::GenerateResponse first =
      choice
          .Take({.token = 0, .prompt_scores = std::vector<v1::ScoredToken>(1)})
          .value();
  EXPECT_EQ(first.prompt_logprobs_size(), 2);
  EXPECT_THAT(first.prompt_token_ids(), testing::ElementsAre(0, 1, 2));
  const v1::GenerateResponse second = choice.Take({.token = 1}).value();
  EXPECT_EQ(second.ShortDebugString(), R"(token_ids: 1 text: "b")");
}

TEST_F(ChoiceTest, AReplayAtAnyPointLeavesTheSameMessagesToCome) {
  request_.add_stop("abf");
  request_.set_min_tokens(6);
  request_.set_return_prompt_token_ids(true);
  const std::vector<int32_t> ids =
      model_.tokenizer.value()
          ->Encode(
              "[THINK]abfé[/"
              "THINK]abéa[TOOL_CALLS]f[ARGS]{éab}[TOOL_CALLS]f[ARGS]{}abf",
              false)
          .value();
  const auto after = [&](size_t cut) {
    Choice choice = Make(/*chat=*/true);
    EXPECT_TRUE(cut == 0 || choice.Replay(std::span(ids).first(cut)));
    std::vector<std::string> messages;
    for (const int32_t token : std::span(ids).subspan(cut)) {
      messages.push_back(
          choice
              .Take({.token = token,
                     .versions = std::make_shared<scheduler::Versions>(
                         scheduler::Versions{.model = "w"})})
              .value()
              .ShortDebugString());
    }
    return messages;
  };
  const std::vector<std::string> whole = after(0);
  EXPECT_THAT(whole, testing::Contains(testing::HasSubstr("{ index: 1 id:")));
  EXPECT_THAT(whole.back(), testing::HasSubstr("stop_string"));
  for (size_t cut = 1; cut < ids.size(); ++cut) {
    EXPECT_THAT(after(cut),
                testing::ElementsAreArray(whole.begin() + cut, whole.end()))
        << cut;
  }
  EXPECT_FALSE(Make(/*chat=*/true).Replay(ids));
}

TEST_F(ChoiceTest, OnlyItsOwnTokenIsAMarkerEvenIfHeldBackOrReplayed) {
  model_.tokenizer = text::Tokenizer::FromJson(R"({
    "added_tokens": [{"content": "<|channel>", "special": true},
                     {"content": "<channel|>", "special": true},
                     {"content": "<pad>", "special": true}],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
    "decoder": {"type": "ByteLevel"},
    "model": {"vocab": {"a": 0, "thought": 1, "<channel": 2, "|>": 3, "Ã": 4},
              "merges": []}})");
  std::vector<int32_t> ids;
  for (const char* token : {"<|channel>", "thought", "<channel", "|>", "<pad>",
                            "Ã", "<channel|>", "a", "a"})
    ids.push_back(model_.tokenizer.value()->IdOf(token).value());
  request_.add_stop("<channel|>ab");
  const chat::OutputParser parser({chat::ReasoningFormat::kGemma4},
                                  chat::ParseConversation("{}").value(), "",
                                  [](absl::string_view) { return true; });
  const auto after = [&](size_t cut) {
    Choice choice =
        std::move(Choice::MakeAll(request_, {}, model_, {parser})[0]);
    EXPECT_TRUE(cut == 0 || choice.Replay(std::span(ids).first(cut)));
    std::vector<std::string> deltas;
    for (const int32_t token : std::span(ids).subspan(cut)) {
      const v1::GenerateResponse next = choice.Take({.token = token}).value();
      deltas.push_back(next.reasoning() + "/" + next.text());
    }
    return deltas;
  };
  const std::vector<std::string> whole = {
      "/", "/", "/", "/", "/", "/", "<channel|>\uFFFD/", "/", "/aa"};
  for (size_t cut = 0; cut < ids.size(); ++cut)
    EXPECT_EQ(after(cut), std::vector(whole.begin() + cut, whole.end())) << cut;
}

TEST_F(ChoiceTest, CallsGetOtherIdsWithAnotherSeed) {
  const auto id = [&] {
    return Run("[TOOL_CALLS]f[ARGS]{}", v1::FINISH_REASON_LENGTH, /*chat=*/true)
        .tool_calls(0)
        .id();
  };
  const std::string first = id();
  request_.mutable_sampling()->set_seed(1);
  EXPECT_NE(id(), first);
}

}  // namespace
}  // namespace anyshard::frontend
