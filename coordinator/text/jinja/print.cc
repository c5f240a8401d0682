#include "coordinator/text/jinja/print.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "coordinator/text/jinja/error.h"
#include "coordinator/text/jinja/operators.h"
#include "coordinator/text/jinja/strings.h"
#include "coordinator/text/unicode.h"

namespace anyshard::jinja {
namespace {

std::string FloatRepr(double value) {
  if (std::isnan(value)) return "nan";
  if (std::isinf(value)) return value < 0 ? "-inf" : "inf";
  const double magnitude = std::abs(value);
  const bool fixed = magnitude == 0 || (magnitude >= 1e-4 && magnitude < 1e16);
  char buffer[32];
  const std::string text(buffer,
                         std::to_chars(buffer, std::end(buffer), value,
                                       fixed ? std::chars_format::fixed
                                             : std::chars_format::scientific)
                             .ptr);
  return fixed && !absl::StrContains(text, '.') ? text + ".0" : text;
}

// Writes `text` in quotes. `escape` is asked about each character that is not
// printable ASCII or a common escape, and returns "" to leave it as it is.
template <typename Escape>
void AppendQuoted(absl::string_view text, char quote, std::string& out,
                  Arena& arena, Escape escape) {
  out += quote;
  size_t copied = 0;
  for (size_t at = 0; at < text.size();) {
    const size_t start = at;
    const char32_t c = text::NextChar(text, at);
    const bool is_syntax = c == '\\' || c == static_cast<char32_t>(quote);
    if (c >= ' ' && c <= '~' && !is_syntax) continue;
    const std::string escaped = is_syntax
                                    ? std::string{'\\', static_cast<char>(c)}
                                : c == '\n' ? "\\n"
                                : c == '\r' ? "\\r"
                                : c == '\t' ? "\\t"
                                            : escape(uint32_t{c});
    if (escaped.empty()) continue;
    arena.Append(out, text.substr(copied, start - copied));
    arena.Append(out, escaped);
    copied = at;
  }
  arena.Append(out, text.substr(copied));
  out += quote;
}

void AppendStringRepr(absl::string_view text, std::string& out, Arena& arena) {
  const bool doubled =
      absl::StrContains(text, '\'') && !absl::StrContains(text, '"');
  AppendQuoted(text, doubled ? '"' : '\'', out, arena,
               [](uint32_t c) -> std::string {
                 if (IsPrintable(c)) return "";
                 if (c <= 0xFF) return absl::StrFormat("\\x%02x", c);
                 return c <= 0xFFFF ? absl::StrFormat("\\u%04x", c)
                                    : absl::StrFormat("\\U%08x", c);
               });
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, Arena& arena)
      : style_(style), arena_(arena) {}

  const std::string& out() const { return out_; }

  void Write(Value value) {
    const Arena::Level level(arena_);
    if (value.is_string()) {
      WriteString(value.text());
    } else if (value.is_list()) {
      WriteEach("[]", value.items(), [this](Value item) { Write(item); });
    } else if (value.is_dict()) {
      WriteDict(value.dict().entries());
    } else {
      arena_.Append(out_, Scalar(value));
    }
  }

 private:
  std::string Scalar(Value value) {
    if (value.is(Kind::kNone)) return "null";
    if (value.is(Kind::kBool)) return value.integer() ? "true" : "false";
    if (!value.is_number()) Fail(Describe(value), " cannot be written as JSON");
    std::string text;
    AppendRepr(value, text, arena_);
    return text == "nan"    ? "NaN"
           : text == "inf"  ? "Infinity"
           : text == "-inf" ? "-Infinity"
                            : text;
  }

  void WriteString(absl::string_view text) {
    AppendQuoted(text, '"', out_, arena_, [this](uint32_t c) -> std::string {
      if (c == '\b') return "\\b";
      if (c == '\f') return "\\f";
      if (c >= ' ' && !style_.ensure_ascii) return "";
      if (c <= 0xFFFF) return absl::StrFormat("\\u%04x", c);
      return absl::StrFormat("\\u%04x\\u%04x", 0xD7C0 + (c >> 10),
                             0xDC00 + (c & 0x3FF));
    });
  }

  void WriteDict(std::span<const Dict::Entry> entries) {
    std::vector<Dict::Entry> sorted;
    if (style_.sort_keys) {
      arena_.Spend(entries.size() * sizeof(Dict::Entry) / kBytesPerStep);
      sorted.assign(entries.begin(), entries.end());
      SortByFirst(sorted, /*reverse=*/false, arena_);
      entries = sorted;
    }
    WriteEach("{}", entries, [this](const Dict::Entry& entry) {
      if (entry.first.is_string()) {
        WriteString(entry.first.text());
      } else {
        WriteString(Scalar(entry.first));
      }
      arena_.Append(out_, style_.after_key);
      Write(entry.second);
    });
  }

  template <typename Item, typename WriteItem>
  void WriteEach(const char* brackets, std::span<const Item> items,
                 WriteItem write) {
    out_ += brackets[0];
    ++depth_;
    for (const Item& item : items) {
      if (&item != items.data()) arena_.Append(out_, style_.after_item);
      BreakLine();
      write(item);
    }
    --depth_;
    if (!items.empty()) BreakLine();
    out_ += brackets[1];
  }

  void BreakLine() {
    if (!style_.indent) return;
    out_ += '\n';
    for (int i = 0; i < depth_; ++i) arena_.Append(out_, *style_.indent);
  }

  const JsonStyle& style_;
  Arena& arena_;
  std::string out_;
  int depth_ = 0;
};

}  // namespace

void AppendStr(Value value, std::string& out, Arena& arena) {
  if (value.is_string()) {
    arena.Append(out, value.text());
  } else if (!value.is(Kind::kUndefined)) {
    AppendRepr(value, out, arena);
  }
}

void AppendRepr(Value value, std::string& out, Arena& arena) {
  const Arena::Level level(arena);
  const char* separator = "";
  switch (value.kind()) {
    case Kind::kUndefined:
      return arena.Append(out, "Undefined");
    case Kind::kNone:
      return arena.Append(out, "None");
    case Kind::kBool:
      return arena.Append(out, value.integer() ? "True" : "False");
    case Kind::kInt:
      return arena.Append(out, absl::StrCat(value.integer()));
    case Kind::kBigInt:
      return arena.Append(out, value.text());
    case Kind::kFloat:
      return arena.Append(out, FloatRepr(value.number()));
    case Kind::kString:
      return AppendStringRepr(value.text(), out, arena);
    case Kind::kList:
    case Kind::kTuple:
      out += value.is(Kind::kList) ? '[' : '(';
      for (const Value item : value.items()) {
        out += std::exchange(separator, ", ");
        AppendRepr(item, out, arena);
      }
      return arena.Append(out, value.is(Kind::kList) ? "]"
                               : value.size() == 1   ? ",)"
                                                     : ")");
    case Kind::kDict:
    case Kind::kNamespace:
      out += value.is_dict() ? "{" : "<Namespace {";
      for (const auto& [key, item] : value.dict().entries()) {
        out += std::exchange(separator, ", ");
        AppendRepr(key, out, arena);
        out += ": ";
        AppendRepr(item, out, arena);
      }
      return arena.Append(out, value.is_dict() ? "}" : "}>");
    default:
      return arena.Append(out, absl::StrCat("<", value.type_name(), ">"));
  }
}

Value ToStr(Value value, Arena& arena) {
  if (value.is_string()) return value;
  std::string out;
  AppendStr(value, out, arena);
  return arena.NewString(out);
}

Value ToJson(Value value, const JsonStyle& style, Arena& arena) {
  JsonWriter writer(style, arena);
  writer.Write(value);
  return arena.NewString(writer.out());
}

Value FormatPercent(absl::string_view pattern, Value::Items arguments,
                    Arena& arena) {
  std::string out;
  size_t used = 0;
  for (size_t at; (at = pattern.find('%')) != pattern.npos;
       pattern.remove_prefix(at + 2)) {
    arena.Append(out, pattern.substr(0, at));
    const absl::string_view code = pattern.substr(at + 1, 1);
    if (code == "%") {
      out += '%';
      continue;
    }
    if (used == arguments.size()) Fail("too few arguments for the format");
    const Value argument = arguments[used++];
    if (code == "s") {
      AppendStr(argument, out, arena);
    } else if (code == "r") {
      AppendRepr(argument, out, arena);
    } else if (code == "d") {
      AppendRepr(Value::Int(AsInteger(argument)), out, arena);
    } else {
      Fail("formats other than %s, %r and %d are not supported");
    }
  }
  if (used < arguments.size()) Fail("too many arguments for the format");
  arena.Append(out, pattern);
  return arena.NewString(out);
}

}  // namespace anyshard::jinja
