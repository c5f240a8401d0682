#include "coordinator/text/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "coordinator/text/jinja/error.h"
#include "coordinator/text/jinja/strings.h"
#include "coordinator/text/unicode.h"

namespace anyshard::jinja {
namespace {

// If `tag` is "{% name %}", returns where its closing sign or "%}" begins.
size_t MatchBareTag(absl::string_view tag, absl::string_view name) {
  absl::string_view rest = tag;
  if (!absl::ConsumePrefix(&rest, "{%")) return absl::string_view::npos;
  if (!absl::ConsumePrefix(&rest, "-")) absl::ConsumePrefix(&rest, "+");
  rest = StripSpace(rest, kLeft);
  if (!absl::ConsumePrefix(&rest, name)) return absl::string_view::npos;
  rest = StripSpace(rest, kLeft);
  for (const char* end : {"%}", "-%}", "+%}"}) {
    if (absl::StartsWith(rest, end)) return tag.size() - rest.size();
  }
  return absl::string_view::npos;
}

class Lexer {
 public:
  explicit Lexer(absl::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> Run() {
    while (true) {
      size_t at = rest_.find('{');
      while (at != absl::string_view::npos &&
             !absl::StrContains("{%#", Peek(at + 1)))
        at = rest_.find('{', at + 1);
      LexText(std::min(at, rest_.size()));
      if (rest_.empty()) break;
      if (Peek(1) == '#') {
        SkipComment();
      } else if (const size_t end = MatchBareTag(rest_, "raw");
                 end != absl::string_view::npos) {
        LexRaw(end);
      } else {
        LexTag();
      }
    }
    Add(Token::kEnd, "the end of the template");
    return std::move(tokens_);
  }

 private:
  char Peek(size_t at = 0) const {
    return at < rest_.size() ? rest_[at] : '\0';
  }

  absl::string_view Take(size_t size) {
    const absl::string_view taken = rest_.substr(0, size);
    line_ += static_cast<int>(std::count(taken.begin(), taken.end(), '\n'));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void SkipSpace() { Take(rest_.size() - StripSpace(rest_, kLeft).size()); }

  void Add(Token::Type type, absl::string_view text) {
    tokens_.push_back({type, std::string(text), line_});
  }

  // Takes the text up to a tag, less what that tag strips.
  void LexText(size_t size) {
    absl::string_view text = rest_.substr(0, size);
    if (Peek(size + 2) == '-') {
      text = StripSpace(text, kRight);
    } else if (size < rest_.size() && Peek(size + 1) != '{' &&
               Peek(size + 2) != '+') {
      const size_t line_start = text.rfind('\n') + 1;
      const bool starts_line = line_start > 0 ||
                               text.data() == source_.data() ||
                               text.data()[-1] == '\n';
      if (starts_line && StripSpace(text.substr(line_start), kLeft).empty())
        text = text.substr(0, line_start);
    }
    if (!text.empty()) Add(Token::kText, text);
    Take(size);
  }

  void TakeOpening() { Take(Peek(2) == '-' || Peek(2) == '+' ? 3 : 2); }

  // Takes `closing` if it is next, with its sign and the space that it strips.
  bool TakeClosing(absl::string_view closing, bool trims_newline) {
    const char sign =
        Peek() == '-' || (Peek() == '+' && trims_newline) ? Peek() : '\0';
    if (!absl::StartsWith(rest_.substr(sign != '\0'), closing)) return false;
    Take(closing.size() + (sign != '\0'));
    if (sign == '-') SkipSpace();
    if (sign == '\0' && trims_newline && Peek() == '\n') Take(1);
    return true;
  }

  void SkipComment() {
    TakeOpening();
    const size_t end = rest_.find("#}");
    if (end == absl::string_view::npos)
      FailAt(line_, "a comment is not closed");
    Take(end - (end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+')));
    TakeClosing("#}", true);
  }

  void LexRaw(size_t closing) {
    Take(closing);
    if (!TakeClosing("%}", false)) FailAt(line_, "raw cannot end in +%}");
    for (size_t at = 0; (at = rest_.find("{%", at)) != absl::string_view::npos;
         ++at) {
      const size_t end = MatchBareTag(rest_.substr(at), "endraw");
      if (end == absl::string_view::npos) continue;
      LexText(at);
      Take(end);
      TakeClosing("%}", true);
      return;
    }
    FailAt(line_, "raw has no endraw");
  }

  void LexTag() {
    const bool is_output = Peek(1) == '{';
    const absl::string_view closing = is_output ? "}}" : "%}";
    const int first_line = line_;
    Add(is_output ? Token::kBeginOutput : Token::kBeginTag, rest_.substr(0, 2));
    TakeOpening();
    int open_braces = 0;
    while (true) {
      SkipSpace();
      const int line = line_;
      if (open_braces <= 0 && TakeClosing(closing, !is_output)) {
        tokens_.push_back({Token::kClose, std::string(closing), line});
        return;
      }
      if (rest_.empty()) FailAt(first_line, "a tag is not closed by ", closing);
      const char c = Peek();
      if (absl::ascii_isdigit(c)) {
        LexNumber();
      } else if (c == '"' || c == '\'') {
        LexString();
      } else if (const size_t size = NameSize(); size > 0) {
        Add(Token::kName, Take(size));
      } else {
        open_braces += (c == '{') - (c == '}');
        LexSymbol();
      }
    }
  }

  size_t NameSize() const {
    size_t size = 0;
    for (size_t at = 0;
         at < rest_.size() && text::IsWordChar(text::NextChar(rest_, at));)
      size = at;
    return size;
  }

  void LexSymbol() {
    for (const char* symbol : {"//", "**", "==", "!=", "<=", ">="}) {
      if (absl::StartsWith(rest_, symbol)) return Add(Token::kSymbol, Take(2));
    }
    size_t size = 0;
    text::NextChar(rest_, size);
    if (!absl::StrContains("+-*/%~[](){}<>=.:|,", Peek()))
      FailAt(line_, "unexpected '", rest_.substr(0, size), "'");
    Add(Token::kSymbol, Take(1));
  }

  void LexNumber() {
    const auto digits_end = [this](size_t at) {
      while (absl::ascii_isdigit(Peek(at + (Peek(at) == '_')))) ++at;
      return at;
    };
    const size_t whole = digits_end(0);
    size_t size = whole;
    // In a.0.1 the numbers are indices.
    if (rest_.data()[-1] != '.') {
      if (Peek(size) == '.' && absl::ascii_isdigit(Peek(size + 1)))
        size = digits_end(size + 1);
      const size_t exponent =
          size + 1 + (Peek(size + 1) == '-' || Peek(size + 1) == '+');
      if (absl::ascii_tolower(Peek(size)) == 'e' &&
          absl::ascii_isdigit(Peek(exponent)))
        size = digits_end(exponent);
    }
    Add(size == whole ? Token::kInteger : Token::kFloat,
        absl::StrReplaceAll(Take(size), {{"_", ""}}));
  }

  void LexString() {
    Token token = {Token::kString, "", line_};
    const char quote = Take(1)[0];
    while (Peek() != quote) {
      if (rest_.empty()) FailAt(token.line, "a string is not closed");
      const char c = Take(1)[0];
      if (c == '\\') {
        LexEscape(token.text);
      } else {
        token.text += c;
      }
    }
    Take(1);
    tokens_.push_back(std::move(token));
  }

  void LexEscape(std::string& out) {
    constexpr absl::string_view kLetters = "\\'\"abfnrtv";
    constexpr absl::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
    const char c = Peek();
    uint32_t code = 0;
    if (const size_t at = kLetters.find(c); at != absl::string_view::npos) {
      Take(1);
      out += kMeanings[at];
    } else if (c == '\n') {
      Take(1);
    } else if (c >= '0' && c <= '7') {
      const absl::string_view digits = rest_.substr(0, 3);
      Take(
          std::from_chars(digits.data(), digits.data() + digits.size(), code, 8)
              .ptr -
          digits.data());
      text::AppendChar(code, out);
    } else if (c == 'x' || c == 'u' || c == 'U') {
      const int size = c == 'x' ? 2 : c == 'u' ? 4 : 8;
      const absl::string_view digits = Take(1 + size).substr(1);
      const char* end = std::from_chars(digits.data(),
                                        digits.data() + digits.size(), code, 16)
                            .ptr;
      if (end - digits.data() != size || code > 0x10FFFF ||
          (code >= 0xD800 && code <= 0xDFFF)) {
        FailAt(line_, "an escape in a string names no character");
      }
      text::AppendChar(code, out);
    } else if (c == 'N') {
      FailAt(line_, "the escape \\N is not supported");
    } else {
      out += '\\';
    }
  }

  const absl::string_view source_;
  absl::string_view rest_;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> Lex(absl::string_view source) {
  const std::string text =
      absl::StrReplaceAll(source, {{"\r\n", "\n"}, {"\r", "\n"}});
  return Lexer(absl::StripSuffix(text, "\n")).Run();
}

}  // namespace anyshard::jinja
