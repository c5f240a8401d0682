// The input is a chat template, rendered for one conversation.

#include "coordinator/text/jinja/from_json.h"
#include "coordinator/text/jinja/template.h"
#include "tests/fuzz/fuzzer.h"

bool anyshard::FuzzOne(absl::string_view input) {
  constexpr absl::string_view kVariables = R"({
    "bos_token": "<s>", "add_generation_prompt": true,
    "tools": [{"function": {"name": "f", "parameters": {"b": 1.5, "a": null}}}],
    "messages": [{"role": "user", "content": " é😀 {{ x }}\n"},
                 {"role": "assistant", "content": "a</think>\nb"}]})";
  const auto parsed = jinja::Template::Parse(input);
  if (!parsed.ok()) return false;
  jinja::Arena arena;
  const auto variables =
      jinja::ValueFromJson(kVariables, "the variables", arena);
  return parsed->Render(variables.value().dict(), arena).ok();
}

ANYSHARD_FUZZER_ENTRY
