// Refusals and limits. test_jinja.py compares what renders with jinja2.

#include "coordinator/text/jinja/template.h"

#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/json.h"
#include "common/base/status.h"
#include "coordinator/text/jinja/from_json.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace anyshard::jinja {
namespace {

using ::testing::HasSubstr;
using Cases = std::initializer_list<std::pair<std::string, std::string>>;

// The output, or the status as text.
std::string Render(absl::string_view source, absl::string_view json = "{}") {
  const auto run = [&]() -> absl::StatusOr<std::string> {
    Arena arena;
    ASSIGN_OR_RETURN(const Value variables, ValueFromJson(json, "data", arena));
    ASSIGN_OR_RETURN(const Template parsed, Template::Parse(source));
    return parsed.Render(variables.dict(), arena);
  };
  const absl::StatusOr<std::string> out = run();
  return out.ok() ? *out : out.status().ToString();
}

std::string Repeat(absl::string_view text, int count) {
  std::string out;
  for (int i = 0; i < count; ++i) absl::StrAppend(&out, text);
  return out;
}

TEST(TemplateTest, RefusesByNameAndLine) {
  for (const auto& [source, message] : Cases{
           {"{% include 'a' %}", "the tag 'include' is not supported"},
           {"{% call f() %}{% endcall %}", "the tag 'call' is not supported"},
           {"{% for a in b recursive %}{% endfor %}",
            "a recursive loop is not supported"},
           {"{{ a | wordwrap }}", "the filter 'wordwrap' is not supported"},
           {"{{ a is escaped }}", "the test 'escaped' is not supported"},
           {"{{ 99999999999999999999 }}", "an integer beyond 64 bits"},
           {"{% break %}", "the tag 'break' does not belong here"},
           {"{% if a %}{% endfor %}", "the tag 'endfor' does not belong here"},
           {"{% if a %}", "expected endif before the end of the template"},
           {"{{ a b }}", "expected the end of the tag, not 'b'"},
           {"{{ a\n\n", "a tag is not closed by }}"},
           {"{{ 'a }}\n\n", "a string is not closed"},
           {"{# a", "a comment is not closed"},
           {"{% raw %}", "raw has no endraw"},
           {"{{ '\\ud800' }}", "an escape in a string names no character"},
           {"{{ a € b }}", "unexpected '€'"},
           {"\xFF", "the text is not UTF-8"},
       }) {
    EXPECT_THAT(Render("one\r\n{# two #}\n" + source),
                HasSubstr("INVALID_ARGUMENT: line 3: " + message));
  }
}

TEST(TemplateTest, FailuresWhileRenderingGiveTheLine) {
  for (const auto& [source, message] : Cases{
           {"{{ a.b }}", "cannot look inside the undefined value 'a'"},
           {"{{ 'a' + 1 }}",
            "cannot apply + to a value of type str and a value of type int"},
           {"{{ [].append(1) }}", "the method 'append' is not allowed"},
           {"{{ 'a'.zfill(3) }}", "the method 'zfill' is not supported"},
           {"{% if 1 %}{{ 1 | wordwrap }}{% endif %}",
            "the filter 'wordwrap' is not supported"},
           {"{{ 2 ** 63 }}", "integers beyond 64 bits"},
           {"{{ range(100001) }}",
            "a range is longer than the limit of 100000"},
           {"{% set n = namespace() %}{% for a in [1] %}{% set n.l = loop %}{% "
            "endfor %}{{ n.l.index }}",
            "using a macro or a loop after the end of its block"},
       }) {
    EXPECT_THAT(Render("\n" + source),
                HasSubstr("FAILED_PRECONDITION: line 2: " + message));
  }
}

TEST(TemplateTest, RaiseExceptionKeepsItsWords) {
  EXPECT_EQ(Render("{{ raise_exception('No ' ~ 1) }}"),
            "INVALID_ARGUMENT: No 1");
}

TEST(TemplateTest, BoundsTheSource) {
  EXPECT_EQ(Render(std::string(kMaxTemplateBytes, 'a')).size(),
            kMaxTemplateBytes);
  EXPECT_THAT(Render(std::string(kMaxTemplateBytes + 1, 'a')),
              HasSubstr("more than the limit of 1048576"));
  for (const auto& [start, unit] : Cases{{"{{", "("},
                                         {"{{", "["},
                                         {"{{", "not "},

                                         {"{{ 1", "+1"},
                                         {"{{ a", ".a"},
                                         {"{{ a", "|trim"},
                                         {"{{ ", "-"},
                                         {"{{ a", " if a else a"},
                                         {"", "{% if a %}"},
                                         {"{% set ", "("}}) {
    EXPECT_THAT(
        Render(start + Repeat(unit, 5000) + (start == "{% set " ? "%}" : "}}")),
        HasSubstr("limit of 256 levels"))
        << unit;
  }
}

TEST(TemplateTest, BoundsRendering) {
  const std::string deep =
      "{% set n = namespace(a=[], b=[]) %}{% for i in range(5000) %}"
      "{% set n.a = [n.a] %}{% set n.b = [n.b] %}{% endfor %}";
  for (const auto& [source, message] : Cases{
           {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "1024 levels"},
           {deep + "{{ n.a }}", "1024 levels"},
           {deep + "{{ n.a | tojson }}", "1024 levels"},
           {deep + "{{ n.a == n.b }}", "1024 levels"},
           {"{% set n = namespace() %}{% set n.n = n %}{{ n }}", "1024 levels"},
           {"{% set s = 'a' * 1000000 %}{% for i in range(9999) %}{{ 'b' in s "
            "}}{% endfor %}",
            "more steps"},
           {"{{ 'a' * 10 ** 15 }}", "longer than the limit of 64"},
           {"{% set s = 'a' * 1000000 %}{% for i in range(99) %}{{ s }}{% "
            "endfor %}",
            "longer than the limit of 64"},
           {"{{ ('a' * 100000).replace('a', 'b' * 100000) }}",
            "longer than the limit of 64"},
           {"{{ [0] * 10 ** 15 }}", "more memory than the limit of 512"},
       }) {
    const std::string result = Render(source).substr(0, 200);
    EXPECT_THAT(result, HasSubstr("RESOURCE_EXHAUSTED: line 1: ")) << source;
    EXPECT_THAT(result, HasSubstr(message)) << source;
  }
}

// In quadratic time or memory these would run into the limits.
TEST(TemplateTest, AccumulatesInLinearTime) {
  EXPECT_EQ(
      Render("{% set n = namespace(s='', l=[]) %}{% for i in range(100000) %}"
             "{% set n.s = n.s + 'é123456789' ~ '.' %}{% set n.l = n.l + [i] %}"
             "{% set rest = n.l[1:] %}{% set end = n.s[-2:] %}"
             "{% endfor %}{{ n.s | length }} {{ n.l | sum }}"),
      "1100000 4999950000");
}

TEST(FromJsonTest, KeepsTheOrderOfManyKeys) {
  std::string object = "{";
  for (int i = 50000; i > 0; --i)
    absl::StrAppend(&object, "\"", i, "\": ", i, i > 1 ? ", " : "}");
  EXPECT_TRUE(Render("{% for k in d if d[k] != k | int %}wrong{% endfor %}{{ d "
                     "| tojson }}",
                     "{\"d\": " + object + "}") == object);
}

TEST(FromJsonTest, RefusesMalformedAndDeepText) {
  const auto nested = [](int depth) {
    return "{\"a\":" + Repeat("[", depth - 1) + Repeat("]", depth - 1) + "}";
  };
  EXPECT_EQ(Render("ok", nested(kMaxJsonDepth)), "ok");
  EXPECT_THAT(Render("", nested(kMaxJsonDepth + 1)),
              HasSubstr("data is nested deeper than the limit of 64"));
  for (const char* json : {"", "{", "{} x", "{\"a\": \"\xFF\"}",
                           "{\"a\": \"\\ud800\"}", "{\"a\": 1e999}"}) {
    EXPECT_THAT(Render("", json), HasSubstr("data is not valid JSON")) << json;
  }
}

}  // namespace
}  // namespace anyshard::jinja
