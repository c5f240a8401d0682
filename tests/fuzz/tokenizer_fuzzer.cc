// The input is a tokenizer.json, and also a text for it to encode.

#include <string>

#include "common/base/json.h"
#include "common/base/status.h"
#include "coordinator/text/tokenizer/detokenizer.h"
#include "coordinator/text/tokenizer/tokenizer.h"
#include "tests/fuzz/fuzzer.h"

bool anyshard::FuzzOne(absl::string_view input) {
  const auto loaded = text::Tokenizer::FromJson(input);
  if (!loaded.ok()) return false;
  const text::Tokenizer& tokenizer = **loaded;
  for (const absl::string_view text :
       {input, absl::string_view(" ab  abab\n<s>é 😀12 ")}) {
    const absl::StatusOr<std::vector<int32_t>> ids =
        tokenizer.Encode(text, true);
    if (!ids.ok()) return false;
    text::Detokenizer stream(tokenizer, {}, false);
    std::string streamed;
    for (const int32_t id : *ids) streamed += stream.Push(id);
    streamed += stream.Finish();
    ANYSHARD_CHECK(streamed == tokenizer.Decode(*ids, false));
    ANYSHARD_CHECK(streamed == ToValidUtf8(streamed));
  }
  return true;
}

ANYSHARD_FUZZER_ENTRY
