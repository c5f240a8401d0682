#include "coordinator/grammar/string_formats.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace anyshard::grammar {

std::optional<std::string> RegexOfFormat(absl::string_view format) {
  using absl::StrCat;
  const std::string leap_year =
      R"((\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00))";
  const std::string date = StrCat(
      R"((([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-)",
      R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|)",
      "(0[13578]|1[02])-31)|", leap_year, "-02-29)");
  const std::string minutes = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time =
      StrCat(minutes, R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])", minutes, ")");
  const std::string label = "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*";
  const std::string uri_character =
      R"(([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2}))";
  if (format == "date") return date;
  if (format == "time") return time;
  if (format == "date-time") return StrCat(date, "T", time);
  if (format == "duration") {
    const std::string hours = R"(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))";
    return StrCat(R"(P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)()", hours, ")?|",
                  hours, R"(|\d+W))");
  }
  if (format == "uuid") return "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}";
  if (format.size() == 5 && absl::StartsWith(format, "uuid") &&
      format[4] >= '1' && format[4] <= '8') {
    return StrCat("[0-9a-f]{8}-[0-9a-f]{4}-", format.substr(4),
                  "[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}");
  }
  if (format == "base64")
    return "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?";
  if (format == "ipvanyaddress")
    return StrCat(*RegexOfFormat("ipv4"), "|", *RegexOfFormat("ipv6"));
  if (format == "hostname") return StrCat(label, R"((\.)", label, ")*");
  if (format == "email")
    return StrCat(R"([\w+-]+(\.[\w+-]+)*@()", label, R"(\.)+[a-zA-Z]{2,24})");
  if (format == "ipv4") {
    const std::string byte = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
    return StrCat(byte, R"((\.)", byte, "){3}");
  }
  if (format == "ipv6") {
    const std::string group = "[0-9a-f]{1,4}";
    std::string regex = StrCat("(", group, ":){7}", group);
    for (int before = 0; before <= 6; ++before) {
      absl::StrAppend(
          &regex, "|",
          before == 0 ? ":" : StrCat("(", group, ":){", before, "}"), ":((",
          group, ":){0,", 6 - before, "}", group, ")?");
    }
    return regex;
  }
  if (format == "uri") {
    return StrCat(R"([a-z][a-z0-9+.-]{0,15}://[a-zA-Z0-9.-]{1,100}(:\d{1,4})?)",
                  "([/?]", uri_character, "*)?(#", uri_character, "*)?");
  }
  return std::nullopt;
}

bool TakesAnyText(absl::string_view format) {
  return format == "password" || format == "binary" || format == "path" ||
         format == "file-path" || format == "directory-path";
}

// Zod's pattern for addresses has lookahead, which no automaton takes.
bool IsImpliedByFormat(absl::string_view pattern, absl::string_view format) {
  return format == "email" &&
         pattern == R"(^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@)"
                    R"(([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$)";
}

}  // namespace anyshard::grammar
