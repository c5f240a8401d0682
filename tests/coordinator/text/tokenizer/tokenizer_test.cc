// Edge cases and refusals. test_tokenizer.py compares with `tokenizers`.

#include "coordinator/text/tokenizer/tokenizer.h"

#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "coordinator/text/tokenizer/detokenizer.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace anyshard::text {
namespace {

using ::testing::ElementsAre;
using Ids = std::vector<int32_t>;

// A tokenizer.json with `settings` and `model`, two lists of further members.
std::string File(absl::string_view settings = "",
                 absl::string_view model = R"("merges": ["a b"])") {
  return absl::StrCat("{", settings, settings.empty() ? "" : ",",
                      R"("model": {"vocab": {"a": 0, "b": 1, "ab": 2},)", model,
                      "}}");
}

std::string SplitFile(absl::string_view regex) {
  return File(absl::StrCat(
      R"("pre_tokenizer": {"type": "Split", "behavior": "Isolated",
                           "pattern": {"Regex": ")",
      absl::StrReplaceAll(regex, {{"\\", "\\\\"}}), "\"}}"));
}

// U+1F600 is F0 9F 98 80.
constexpr absl::string_view kByteLevel = R"({
  "added_tokens": [{"content": "<|end of text|>", "special": true}],
  "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
  "decoder": {"type": "ByteLevel"},
  "model": {"vocab": {"a": 0, "Ġa": 1, "ðŁ": 2, "ĺĢ": 3}, "merges": []}})";

constexpr absl::string_view kSentencePiece = R"({
  "added_tokens": [{"content": "<s>", "special": true}],
  "decoder": {"type": "Sequence", "decoders": [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"}, {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
  "model": {"merges": [], "vocab":
    {"<s>": 0, "▁a": 1, "<0x0A>": 2, "<0xE2>": 3, "<0x82>": 4, "<0xAC>": 5}}})";

std::vector<std::string> Stream(const Tokenizer& tokenizer, const Ids& prompt,
                                const Ids& ids) {
  Detokenizer detokenizer(tokenizer, prompt, /*skip_special_tokens=*/true);
  std::vector<std::string> chunks;
  for (const int32_t id : ids) chunks.push_back(detokenizer.Push(id));
  chunks.push_back(detokenizer.Finish());
  return chunks;
}

TEST(TokenizerTest, BothFormsOfMergesGiveTheSameIds) {
  for (const char* merges : {R"("merges": ["a b"])", R"("merges": [["a","b"]])",
                             R"("merges": ["#version: 0.2", "a b"])"}) {
    ASSERT_OK_AND_ASSIGN(auto tokenizer, Tokenizer::FromJson(File("", merges)));
    ASSERT_OK_AND_ASSIGN(const Ids ids, tokenizer->Encode("baab", true));
    EXPECT_THAT(ids, ElementsAre(1, 0, 2));
  }
}

TEST(TokenizerTest, DescribesItsTokens) {
  ASSERT_OK_AND_ASSIGN(auto tokenizer, Tokenizer::FromJson(kByteLevel));
  EXPECT_EQ(tokenizer->size(), 5);
  EXPECT_EQ(tokenizer->max_token_bytes(), 15);
  EXPECT_EQ(tokenizer->IdOf("Ġa"), 1);
  EXPECT_EQ(tokenizer->IdOf("<|end of text|>"), 4);
  EXPECT_EQ(tokenizer->IdOf(" a"), std::nullopt);
  EXPECT_EQ(tokenizer->Spelling(1), "Ġa");
  EXPECT_EQ(tokenizer->Bytes(1), " a");
  EXPECT_EQ(tokenizer->Bytes(2), "\xF0\x9F");
  EXPECT_TRUE(tokenizer->IsSpecial(4));
  EXPECT_FALSE(tokenizer->IsSpecial(0));
}

TEST(TokenizerTest, IdsWithoutATokenGiveNothing) {
  ASSERT_OK_AND_ASSIGN(auto tokenizer, Tokenizer::FromJson(kByteLevel));
  EXPECT_EQ(tokenizer->Decode(Ids{-1, 2, 5, INT32_MAX, 3}, false), "😀");
  EXPECT_EQ(tokenizer->Spelling(5), "");
  EXPECT_EQ(tokenizer->Bytes(-1), "");
}

TEST(TokenizerTest, RefusesTextThatIsNotUtf8) {
  ASSERT_OK_AND_ASSIGN(auto tokenizer, Tokenizer::FromJson(kByteLevel));
  for (const char* text : {"a\xFF", "a\x80", "a\xC0\x80", "a\xE0\x80\x80",
                           "a\xED\xA0\x80", "a\xF4\x90\x80\x80", "a\xF0\x9F"}) {
    EXPECT_THAT(tokenizer->Encode(text, false), FailsWith("at offset 1"));
  }
}

TEST(TokenizerTest, RefusesTextOverTheLimit) {
  ASSERT_OK_AND_ASSIGN(auto tokenizer, Tokenizer::FromJson(kByteLevel));
  EXPECT_THAT(tokenizer->Encode(std::string(kMaxTextBytes + 1, 'a'), false),
              FailsWith("longer than the limit"));
}

TEST(TokenizerTest, SaysWhatToDoWithoutTokenizerJson) {
  const TempDir dir;
  EXPECT_THAT(Tokenizer::Load(dir.path()), FailsWith("has no tokenizer.json"));
  EXPECT_TRUE(absl::IsNotFound(Tokenizer::Load(dir.path()).status()));
  dir.Write("tokenizer.model", "");
  EXPECT_THAT(Tokenizer::Load(dir.path()), FailsWith("save_pretrained"));
  EXPECT_TRUE(absl::IsNotFound(Tokenizer::Load(dir.path()).status()));
  dir.Write("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n");
  EXPECT_THAT(Tokenizer::Load(dir.path()), FailsWith("git lfs pull"));
}

TEST(TokenizerTest, ReadsFilesSavedOnWindows) {
  const TempDir dir;
  dir.Write("tokenizer.json", "\xEF\xBB\xBF" + File() + "\r\n");
  ASSERT_OK_AND_ASSIGN(auto tokenizer, Tokenizer::Load(dir.path()));
  EXPECT_EQ(tokenizer->IdOf("ab"), 2);

  std::string utf16 = "\xFF\xFE";
  for (const char c : File()) utf16 += {c, '\0'};
  dir.Write("tokenizer.json", utf16);
  EXPECT_THAT(Tokenizer::Load(dir.path()),
              FailsWith("tokenizer.json is UTF-16"));
}

TEST(TokenizerTest, RefusesEveryTruncation) {
  for (size_t size = 0; size < kByteLevel.size(); ++size) {
    EXPECT_THAT(Tokenizer::FromJson(kByteLevel.substr(0, size)),
                FailsWith("tokenizer.json is not valid JSON"));
  }
}

TEST(TokenizerTest, RefusesByName) {
  const auto normalizers = [](int count, const std::string& step) {
    return File(absl::StrCat(
        R"("normalizer": {"type": "Sequence", "normalizers": [)",
        absl::StrJoin(std::vector<std::string>(count, step), ","), "]}"));
  };
  const std::pair<std::string, const char*> cases[] = {
      {"[]", "must be an object"},
      {"{}", "model.vocab must be an object"},
      {std::string(100, '[') + std::string(100, ']'), "nested deeper"},
      {R"({"normalizer": {"type": "Precompiled"},
           "model": {"type": "Unigram", "vocab": [["a", -1.5]]}})",
       R"(model.type is "Unigram")"},
      {R"({"model": {"vocab": {"a": -1}, "merges": []}})", "an id from 0"},
      {R"({"model": {"vocab": {"a": 4194304}, "merges": []}})", "an id from 0"},
      {File("", R"("merges": ["a b", "a b c"])"), "model.merges[1]"},
      {File("", R"("merges": [["a"]])"), "model.merges[0]"},
      {File("", R"("merges": [["a", ["b"]]])"), "model.merges[0]"},
      {File("", R"("merges": ["b a"])"), R"(the token "ba")"},
      {File("", R"("merges": [], "dropout": 0.1)"), "model.dropout"},
      {File("", R"("merges": [], "end_of_word_suffix": "</w>")"),
       "model.end_of_word_suffix"},
      {File("", R"("merges": [], "byte_fallback": "yes")"),
       "model.byte_fallback must be true or false"},
      {normalizers(1, R"({"type": "Lowercase"})"),
       R"(normalizer.normalizers[0].type is "Lowercase")"},
      {normalizers(33, R"({"type": "NFC"})"), "limit of 32 steps"},
      {normalizers(7, R"({"type": "Replace", "pattern": {"String": "a"},
                          "content": "aa"})"),
       "can lengthen"},
      {normalizers(1, R"({"type": "Replace", "pattern": {"Regex": " +"}})"),
       "pattern.Regex"},
      {File(R"("pre_tokenizer": {"type": "Whitespace"})"), "Whitespace"},
      {File(R"("pre_tokenizer": {"type": "Metaspace", "replacement": "ab"})"),
       "replacement must be one character"},
      {File(R"("post_processor": {"type": "RobertaProcessing"})"), "Roberta"},
      {File(R"("post_processor": {"type": "TemplateProcessing", "single":
               [{"SpecialToken": {"id": "bos"}}, {"Sequence": {"id": "A"}}]})"),
       "special_tokens.bos.ids is missing"},
      {File(R"("decoder": {"type": "Strip"})"), R"(decoder.type is "Strip")"},
      {File(R"("added_tokens": [{"content": 1}])"), "added_tokens[0].content"},
      {File(absl::StrCat(R"("added_tokens": [{"content": ")",
                         std::string(1025, 'a'), "\"}]")),
       "limit of 1024 bytes"},
      {SplitFile("(a"), "does not compile"},
      {SplitFile("a\\"), "does not compile"},
      {SplitFile("\\h+"), "\\h"},
      {SplitFile("\\xE9"), "\\x"},
      {SplitFile("(?m:.)"), "(?m"},
      {SplitFile("[a[b]]"), "[ inside a class"},
      {SplitFile("[a-z&&]"), "&& other than between plain classes"},
      {SplitFile("[a-z&&[b]c]"), "&&"},
      {SplitFile("[a&&[b[c]]]"), "&&"},
      {SplitFile(absl::StrCat(
           "[", absl::StrJoin(std::vector<std::string>(18, "a"), "&&"), "]")),
       "&& more than 16 times"},
      {SplitFile("\\p{N}{1,3}+"), "{n}+"},
  };
  for (const auto& [file, message] : cases) {
    EXPECT_THAT(Tokenizer::FromJson(file), FailsWith(message)) << file;
  }
}

TEST(TokenizerTest, ExponentialRegexFailsInsteadOfHanging) {
  ASSERT_OK_AND_ASSIGN(auto tokenizer,
                       Tokenizer::FromJson(SplitFile("(a|aa)+$")));
  EXPECT_THAT(tokenizer->Encode(std::string(100, 'a') + "b", false),
              FailsWith("gave up"));
}

// In quadratic time, any of these would outlast the test's time limit.
TEST(TokenizerTest, EncodesLongRuns) {
  ASSERT_OK_AND_ASSIGN(auto tokenizer, Tokenizer::FromJson(R"json({
    "added_tokens": [{"content": "\t", "lstrip": true, "rstrip": true}],
    "normalizer": {"type": "NFC"},
    "pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern":
      {"Regex": "\\p{L}+|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"}},
    "model": {"merges": [["a", "a"], [" ", " "]], "vocab":
      {"a": 0, "aa": 1, " ": 2, "  ": 3, "\u0301": 4, "\u0323": 5}}})json"));
  constexpr size_t kCount = 1 << 20;
  const auto encodes = [&](const std::string& text, const Ids& expected) {
    const absl::StatusOr<Ids> ids = tokenizer->Encode(text, false);
    return ids.ok() && *ids == expected;
  };
  EXPECT_TRUE(encodes(std::string(kCount, 'a'), Ids(kCount / 2, 1)));
  EXPECT_TRUE(encodes(std::string(kCount, ' '), Ids(kCount / 2, 3)));
  EXPECT_TRUE(encodes(std::string(kCount, '\t'), {6}));

  std::string marks;
  for (size_t i = 0; i < kCount / 2; ++i) marks += "\u0301\u0323";
  Ids marks_below_first(kCount / 2, 5);
  marks_below_first.resize(kCount, 4);
  EXPECT_TRUE(encodes(marks, marks_below_first));
}

TEST(TokenizerTest, ThreadsShareOneTokenizer) {
  ASSERT_OK_AND_ASSIGN(auto tokenizer, Tokenizer::FromJson(SplitFile("ab")));
  std::vector<std::jthread> threads;
  for (int count = 1; count <= 4; ++count) {
    threads.emplace_back([&tokenizer, count] {
      const std::string text =
          absl::StrJoin(std::vector<std::string>(count, "ab"), "");
      for (int i = 0; i < 2000; ++i) {
        ASSERT_OK_AND_ASSIGN(const Ids ids, tokenizer->Encode(text, false));
        ASSERT_EQ(ids, Ids(count, 2));
      }
    });
  }
}

TEST(DetokenizerTest, HoldsBackHalfAnEmoji) {
  ASSERT_OK_AND_ASSIGN(auto tokenizer, Tokenizer::FromJson(kByteLevel));
  EXPECT_THAT(Stream(*tokenizer, {}, {0, 2, 3}), ElementsAre("a", "", "😀", ""));
  EXPECT_THAT(Stream(*tokenizer, {0, 2}, {3}), ElementsAre("😀", ""));
  EXPECT_THAT(Stream(*tokenizer, {}, {2, 0}), ElementsAre("", "\uFFFDa", ""));
  EXPECT_THAT(Stream(*tokenizer, {}, {2}), ElementsAre("", "\uFFFD"));
}

TEST(DetokenizerTest, KeepsTheLeadingSpaceOnlyAfterText) {
  ASSERT_OK_AND_ASSIGN(auto tokenizer, Tokenizer::FromJson(kSentencePiece));
  EXPECT_THAT(Stream(*tokenizer, {0, 1}, {1}), ElementsAre(" a", ""));
  EXPECT_THAT(Stream(*tokenizer, {1, 0}, {1}), ElementsAre(" a", ""));
  EXPECT_THAT(Stream(*tokenizer, {0}, {1, 1}), ElementsAre("a", " a", ""));
}

TEST(DetokenizerTest, SendsByteTokensAsSoonAsTheyFormACharacter) {
  ASSERT_OK_AND_ASSIGN(auto tokenizer, Tokenizer::FromJson(kSentencePiece));
  EXPECT_THAT(Stream(*tokenizer, {}, {2, 3, 4, 5, 3, 4}),
              ElementsAre("\n", "", "", "€", "", "", "\uFFFD\uFFFD"));
}

}  // namespace
}  // namespace anyshard::text
