#include "coordinator/grammar/scalars.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "coordinator/grammar/keywords.h"
#include "coordinator/grammar/regex_parser.h"
#include "coordinator/grammar/string_formats.h"

namespace anyshard::grammar {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// Up to these a double holds every integer, and every millionth.
constexpr double kLargestInteger = 0x1p53 - 1;
constexpr double kLargestFraction = 4e9;
constexpr double kMillion = 1e6;
// XGrammar takes a state for each remainder.
constexpr int64_t kLargestMultiple = 1024;
constexpr int64_t kMostListedMultiples = 2048;

// The least number that the schemas allow, or with `sign` -1 minus the
// greatest.
double Limit(Schemas schemas, int sign) {
  double limit = -kInfinity;
  for (const jinja::Value schema : schemas) {
    const jinja::Value closed = schema[sign > 0 ? "minimum" : "maximum"];
    jinja::Value open =
        schema[sign > 0 ? "exclusiveMinimum" : "exclusiveMaximum"];
    // In OpenAPI 3.0, it is a flag about the other bound.
    if (open.is_bool()) open = IsFalse(open) ? jinja::Value() : closed;
    if (closed.is_number()) limit = std::max(limit, sign * closed.number());
    if (open.is_number())
      limit = std::max(limit, std::nextafter(sign * open.number(), kInfinity));
  }
  return limit;
}

// The first number from `limit` on that can be written with a bound.
double RoundInwards(double limit, bool is_integer) {
  if (is_integer || std::abs(limit) > kLargestFraction)
    return std::max(std::ceil(limit), -kLargestInteger);
  const double steps = std::round(limit * kMillion);
  return (steps / kMillion < limit ? steps + 1 : steps) / kMillion;
}

absl::Status NotWith(absl::string_view keyword, absl::string_view reason) {
  return absl::UnimplementedError(
      absl::StrCat(keyword, " cannot be enforced ", reason));
}

// Empty if the schema has none that says anything about the text.
absl::string_view FormatOf(jinja::Value schema) {
  const jinja::Value format = schema["format"];
  return format.is_string() && !TakesAnyText(format.text()) ? format.text()
                                                            : "";
}

// Keeps the first.
absl::Status ReadPattern(jinja::Value schema, std::optional<Pattern>& pattern) {
  const absl::string_view format = FormatOf(schema);
  const jinja::Value regex = schema["pattern"];
  if (format.empty() && !regex.is_string()) return absl::OkStatus();
  if (pattern) return NotWith("pattern or format", "together with another");
  const std::optional<std::string> known = RegexOfFormat(format);
  if (!regex.is_string() || IsImpliedByFormat(regex.text(), format)) {
    if (!known)
      return NotWith(absl::StrCat("format ", format.substr(0, 64)),
                     "since it is unknown");
    ASSIGN_OR_RETURN(pattern, ParseRegex(*known));
    return absl::OkStatus();
  }
  absl::StatusOr<Pattern> parsed =
      ParseRegex(regex.text(), Anchoring::kAsWritten);
  if (!parsed.ok())
    return NotWith("pattern",
                   absl::StrCat("since ", parsed.status().message()));
  pattern = *std::move(parsed);
  // A pattern for the whole text says what its writer means by the format.
  const bool is_whole =
      absl::StartsWith(regex.text(), "^") && absl::EndsWith(regex.text(), "$");
  return format.empty() || is_whole
             ? absl::OkStatus()
             : NotWith("format", "together with a pattern that lacks ^ or $");
}

}  // namespace

Count CountOf(Schemas schemas, absl::string_view least,
              absl::string_view most) {
  const auto read = [](jinja::Value value, int64_t fallback) {
    return value.is_number() ? static_cast<int64_t>(std::min<double>(
                                   value.number(), Count::kAny))
                             : fallback;
  };
  Count count;
  for (const jinja::Value schema : schemas) {
    count = {std::max(count.least, read(schema[least], 0)),
             std::min(count.most, read(schema[most], Count::kAny))};
  }
  return count;
}

absl::Status AddNumbers(Schemas schemas, bool only_integers,
                        std::vector<Alternative>& out) {
  absl::Status status;
  int64_t multiple = 0;
  for (const jinja::Value schema : schemas) {
    const jinja::Value given = schema["multipleOf"];
    if (IsAbsent(given)) continue;
    if (TypeOf(given) != kInteger ||
        std::max<double>(given.number(), static_cast<double>(multiple)) >=
            Count::kAny) {
      status = NotWith("multipleOf", "unless it is a whole number below 2^30");
    } else {
      multiple = std::lcm(std::max<int64_t>(1, multiple),
                          static_cast<int64_t>(given.number()));
    }
  }
  Number number = {.is_integer = only_integers || multiple > 0};
  const double least = Limit(schemas, 1);
  const double most = -Limit(schemas, -1);
  if (least > most) return status;
  if (least > -kInfinity) number.least = RoundInwards(least, number.is_integer);
  if (most < kInfinity) number.most = -RoundInwards(-most, number.is_integer);
  if (least > kLargestInteger || most < -kLargestInteger)
    return NotWith("minimum or maximum", "beyond 2^53");
  if (number.least && number.most && *number.least > *number.most) {
    return number.is_integer
               ? status
               : NotWith("minimum and maximum", "less than a millionth apart");
  }
  if (multiple > 1 && number.least && number.most &&
      (*number.most - *number.least) / static_cast<double>(multiple) <
          kMostListedMultiples) {
    const auto first = static_cast<int64_t>(*number.least);
    for (int64_t value = first + (multiple - first % multiple) % multiple;
         value <= static_cast<int64_t>(*number.most); value += multiple)
      out.emplace_back(Constant{jinja::Value::Int(value)});
    return status;
  }
  if (multiple > 1 && number.is_free() && multiple <= kLargestMultiple) {
    number.multiple_of = multiple;
  } else if (multiple > 1) {
    status = NotWith(
        "multipleOf",
        absl::StrCat("unless minimum and maximum leave at most ",
                     kMostListedMultiples,
                     " multiples, or there are no bounds and it is at most ",
                     kLargestMultiple));
  }
  out.emplace_back(number);
  return status;
}

absl::Status AddStrings(Schemas schemas, std::vector<Alternative>& out) {
  absl::Status status;
  String string = {.length = CountOf(schemas, "minLength", "maxLength")};
  for (const jinja::Value schema : schemas)
    status.Update(ReadPattern(schema, string.pattern));
  if (string.length.least > string.length.most) return status;
  if (string.pattern) {
    const std::optional<Pattern> possible = string.pattern->Without({});
    if (!possible) return status;
    string.pattern = possible->WithLength(string.length);
    if (!string.pattern) {
      string.pattern = possible;
      status.Update(
          NotWith("minLength and maxLength", "with this pattern or format"));
    }
  }
  out.emplace_back(std::move(string));
  return status;
}

absl::Status AddIfWithinBounds(Schemas schemas, jinja::Value value,
                               std::vector<Alternative>& out) {
  absl::Status status;
  if (value.is_string()) {
    const Count length = CountOf(schemas, "minLength", "maxLength");
    const int64_t size = std::ranges::count_if(
        value.text(), [](char c) { return (c & 0xC0) != 0x80; });
    if (size < length.least || size > length.most) return status;
    for (const jinja::Value schema : schemas) {
      if (!IsAbsent(schema["pattern"]) || RegexOfFormat(FormatOf(schema)))
        status = NotWith("pattern or format", "together with enum or const");
    }
  } else if ((TypeOf(value) & kNumber) != 0) {
    const double number = value.number();
    if (number < Limit(schemas, 1) || number > -Limit(schemas, -1))
      return status;
    for (const jinja::Value schema : schemas) {
      if (schema["multipleOf"].is_number() &&
          std::fmod(number, schema["multipleOf"].number()) != 0)
        return status;
    }
  }
  out.emplace_back(Constant{value});
  return status;
}

}  // namespace anyshard::grammar
