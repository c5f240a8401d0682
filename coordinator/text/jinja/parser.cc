// Recursive descent, with Jinja's precedence.

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "coordinator/text/jinja/error.h"
#include "coordinator/text/jinja/lexer.h"
#include "coordinator/text/jinja/program.h"

namespace anyshard::jinja {
namespace {

using Nodes = std::vector<const Node*>;

struct BinarySymbol {
  absl::string_view text;
  Operator op;
  int precedence;
};

constexpr int kComparing = 0;
constexpr BinarySymbol kBinarySymbols[] = {
    {"==", Operator::kEqual, kComparing},
    {"!=", Operator::kNotEqual, kComparing},
    {"<", Operator::kLess, kComparing},
    {"<=", Operator::kLessEqual, kComparing},
    {">", Operator::kGreater, kComparing},
    {">=", Operator::kGreaterEqual, kComparing},
    {"in", Operator::kIn, kComparing},
    {"+", Operator::kAdd, 1},
    {"-", Operator::kSubtract, 1},
    {"~", Operator::kConcatenate, 2},
    {"*", Operator::kMultiply, 3},
    {"/", Operator::kDivide, 3},
    {"//", Operator::kFloorDivide, 3},
    {"%", Operator::kModulo, 3},
    {"**", Operator::kPower, 4},
};

class Parser {
 public:
  explicit Parser(Program& program)
      : program_(program), tokens_(Lex(program.source)) {
    VariableIndex("loop");
  }

  void Run() {
    program_.root = Body({});
    if (unknown_.empty()) return;
    const Node& node = *unknown_.front();
    FailAt(node.line,
           node.type == Node::kFilter ? "the filter '" : "the test '",
           node.name, "' is not supported");
  }

 private:
  // Tokens.

  const Token& Peek(size_t ahead = 0) const {
    return tokens_[std::min(at_ + ahead, tokens_.size() - 1)];
  }

  bool Sees(absl::string_view text, size_t ahead = 0) const {
    const Token& token = Peek(ahead);
    return (token.type == Token::kName || token.type == Token::kSymbol) &&
           token.text == text;
  }

  bool Accept(absl::string_view text) {
    const bool seen = Sees(text);
    at_ += seen;
    return seen;
  }

  [[noreturn]] void Expected(absl::string_view what) const {
    const Token& token = Peek();
    if (token.type == Token::kEnd)
      FailAt(token.line, "expected ", what, " before ", token.text);
    FailAt(token.line, "expected ", what, ", not '", token.text, "'");
  }

  [[noreturn]] void Refuse(absl::string_view what) const {
    FailAt(Peek().line, what, " is not supported");
  }

  void Expect(absl::string_view text) {
    if (!Accept(text)) Expected(absl::StrCat("'", text, "'"));
  }

  void ExpectClose() {
    if (Peek().type != Token::kClose) Expected("the end of the tag");
    ++at_;
  }

  absl::string_view ExpectName() {
    if (Peek().type != Token::kName) Expected("a name");
    return program_.strings.NewString(tokens_[at_++].text).text();
  }

  // Calls `parse` for each item of a list with commas, and takes `closing`.
  template <typename ParseItem>
  void EachUntil(absl::string_view closing, ParseItem parse) {
    while (!Accept(closing)) {
      parse();
      if (!Accept(",")) return Expect(closing);
    }
  }

  // Nodes.

  void CheckNesting(int levels) const {
    if (levels > kMaxNesting)
      FailAt(Peek().line, "nested deeper than the limit of ", kMaxNesting,
             " levels");
  }

  auto Descend() {
    CheckNesting(++depth_);
    return absl::Cleanup([this] { --depth_; });
  }

  Node* Make(Node::Type type, Nodes children = {}) {
    Node& node = program_.nodes.emplace_back(
        Node{.type = type, .line = tokens_[at_ - (at_ > 0)].line});
    for (const Node* child : children) {
      if (child != nullptr)
        node.height = std::max(node.height, child->height + 1);
    }
    CheckNesting(node.height);
    node.children = std::move(children);
    return &node;
  }

  Node* Named(Node::Type type, absl::string_view name, Nodes children) {
    Node* node = Make(type, std::move(children));
    node->name = name;
    return node;
  }

  const Node* Constant(Value value) {
    Node* node = Make(Node::kConstant);
    node->constant = value;
    return node;
  }

  int VariableIndex(absl::string_view name) {
    const auto [entry, is_new] = indices_.emplace(name, indices_.size());
    if (is_new) program_.variables.push_back(name);
    return entry->second;
  }

  const Node* Variable() {
    Node* node = Named(Node::kVariable, ExpectName(), {});
    node->variable = VariableIndex(node->name);
    return node;
  }

  // Statements.

  // Stops in front of the name of a tag among `ends`, of which the last closes
  // the construct.
  const Node* Body(std::initializer_list<absl::string_view> ends) {
    const auto level = Descend();
    Nodes statements;
    while (Peek().type != Token::kEnd) {
      const Token& token = tokens_[at_++];
      if (token.type == Token::kText) {
        statements.push_back(Make(
            Node::kOutput, {Constant(program_.strings.NewString(token.text))}));
        continue;
      }
      if (token.type == Token::kBeginOutput) {
        statements.push_back(Make(Node::kOutput, {Tuple()}));
      } else if (std::any_of(
                     ends.begin(), ends.end(),
                     [this](absl::string_view end) { return Sees(end); })) {
        return Make(Node::kBody, std::move(statements));
      } else {
        Node* statement = Statement();
        statement->line = token.line;
        statements.push_back(statement);
      }
      ExpectClose();
    }
    if (ends.size() > 0) Expected(*std::rbegin(ends));
    return Make(Node::kBody, std::move(statements));
  }

  const Node* Block(std::initializer_list<absl::string_view> ends) {
    Accept(":");
    ExpectClose();
    return Body(ends);
  }

  // A block that break and continue cannot leave.
  const Node* ClosedBlock(absl::string_view end) {
    const bool in_loop = std::exchange(in_loop_, false);
    const Node* body = Block({end});
    in_loop_ = in_loop;
    Expect(end);
    return body;
  }

  Node* Statement() {
    if (Accept("if")) return If();
    if (Accept("for")) return For();
    if (Accept("set")) return Set();
    if (Accept("macro")) return Macro();
    if (Accept("with")) return With();
    if (Accept("filter"))
      return Make(Node::kOutput, {FilteredBlock(true, "endfilter")});
    if (Accept("generation"))
      return Make(Node::kWith, {ClosedBlock("endgeneration")});
    if (in_loop_ && Accept("break")) return Make(Node::kBreak);
    if (in_loop_ && Accept("continue")) return Make(Node::kContinue);
    const absl::string_view name = ExpectName();
    if (name == "break" || name == "continue" || name == "else" ||
        name == "elif" || name.substr(0, 3) == "end") {
      FailAt(Peek().line, "the tag '", name, "' does not belong here");
    }
    Refuse(absl::StrCat("the tag '", name, "'"));
  }

  Node* If() {
    const size_t unknown_before = unknown_.size();
    Nodes parts;
    do {
      parts.push_back(Tuple(&Parser::Or));
      parts.push_back(Block({"elif", "else", "endif"}));
    } while (Accept("elif"));
    parts.push_back(Accept("else") ? Block({"endif"}) : nullptr);
    Expect("endif");
    unknown_.resize(unknown_before);
    return Make(Node::kIf, std::move(parts));
  }

  Node* For() {
    const Node* target = Tuple(&Parser::Target);
    Expect("in");
    const Node* iterable = Tuple(&Parser::Or);
    const Node* condition = Accept("if") ? Expression() : nullptr;
    if (Sees("recursive")) Refuse("a recursive loop");
    const bool in_loop = std::exchange(in_loop_, true);
    const Node* body = Block({"else", "endfor"});
    in_loop_ = in_loop;
    const Node* otherwise = Accept("else") ? Block({"endfor"}) : nullptr;
    Expect("endfor");
    return Make(Node::kFor, {target, iterable, condition, body, otherwise});
  }

  Node* Set() {
    const Node* target = Tuple(&Parser::Target);
    return Make(
        Node::kSet,
        {target, Accept("=") ? Tuple() : FilteredBlock(Accept("|"), "endset")});
  }

  // The filters come first in the text, but apply to the block after them.
  const Node* FilteredBlock(bool has_filters, absl::string_view end) {
    Node* capture = Make(Node::kCapture);
    const Node* result = capture;
    for (; has_filters; has_filters = Accept("|")) result = Filter(result);
    capture->children = {ClosedBlock(end)};
    return result;
  }

  Node* With() {
    Nodes parts;
    while (Peek().type != Token::kClose) {
      if (!parts.empty()) Expect(",");
      parts.push_back(Target());
      Expect("=");
      parts.push_back(Expression());
    }
    parts.push_back(Block({"endwith"}));
    Expect("endwith");
    return Make(Node::kWith, std::move(parts));
  }

  Node* Macro() {
    Nodes parts = {Variable(), nullptr};
    Expect("(");
    EachUntil(")", [&] {
      parts.push_back(Variable());
      parts.push_back(Accept("=") ? Expression() : nullptr);
    });
    parts[1] = ClosedBlock("endmacro");
    return Make(Node::kMacro, std::move(parts));
  }

  const Node* Target() {
    const auto level = Descend();
    if (Accept("(")) {
      const Node* inner = Tuple(&Parser::Target);
      Expect(")");
      return inner;
    }
    const Node* variable = Variable();
    return Accept(".") ? Named(Node::kAttribute, ExpectName(), {variable})
                       : variable;
  }

  // Expressions, from the loosest to the tightest.

  // One item, or a tuple of them if there is a comma.
  const Node* Tuple(const Node* (Parser::*item)() = &Parser::Expression) {
    Nodes items = {(this->*item)()};
    if (!Sees(",")) return items[0];
    while (Accept(",") && Peek().type != Token::kClose && !Sees(")") &&
           !Sees("in"))
      items.push_back((this->*item)());
    return Make(Node::kTuple, std::move(items));
  }

  const Node* Expression() {
    const auto level = Descend();
    const size_t unknown_before = unknown_.size();
    const Node* node = Or();
    while (Accept("if")) {
      node = Make(Node::kConditional,
                  {Or(), node, Accept("else") ? Expression() : nullptr});
      unknown_.resize(unknown_before);
    }
    return node;
  }

  const Node* Or() {
    const Node* node = And();
    while (Accept("or")) node = Make(Node::kOr, {node, And()});
    return node;
  }

  const Node* And() {
    const Node* node = Not();
    while (Accept("and")) node = Make(Node::kAnd, {node, Not()});
    return node;
  }

  const Node* Not() {
    if (!Accept("not")) return Comparison();
    const auto level = Descend();
    return Make(Node::kNot, {Not()});
  }

  const BinarySymbol* AcceptBinary(int precedence) {
    for (const BinarySymbol& symbol : kBinarySymbols) {
      if (symbol.precedence >= precedence && Accept(symbol.text))
        return &symbol;
    }
    return nullptr;
  }

  const Node* Comparison() {
    Nodes parts = {Binary(kComparing + 1)};
    while (true) {
      const bool negated = Sees("in", 1) && Accept("not");
      const BinarySymbol* symbol = AcceptBinary(kComparing);
      if (symbol == nullptr) break;
      Node* operand = Make(Node::kOperand, {Binary(kComparing + 1)});
      operand->op = negated ? Operator::kNotIn : symbol->op;
      parts.push_back(operand);
    }
    return parts.size() == 1 ? parts[0]
                             : Make(Node::kComparison, std::move(parts));
  }

  const Node* Binary(int precedence) {
    const Node* left = Filters(Unary());
    while (const BinarySymbol* symbol = AcceptBinary(precedence)) {
      Node* node = Make(Node::kBinary, {left, Binary(symbol->precedence + 1)});
      node->op = symbol->op;
      left = node;
    }
    return left;
  }

  const Node* Unary() {
    const int sign = Accept("-") ? -1 : Accept("+") ? 1 : 0;
    if (sign == 0) return Postfix(Primary());
    const auto level = Descend();
    Node* node = Make(Node::kSign, {Unary()});
    node->constant = Value::Int(sign);
    return node;
  }

  const Node* Filters(const Node* node) {
    while (true) {
      if (Accept("|")) {
        node = Filter(node);
      } else if (Accept("is")) {
        node = Accept("not") ? Make(Node::kNot, {Test(node)}) : Test(node);
      } else {
        return node;
      }
    }
  }

  const Node* Resolve(Node* node, const Builtin* builtin) {
    node->builtin = builtin;
    if (builtin == nullptr) unknown_.push_back(node);
    return node;
  }

  const Node* Filter(const Node* subject) {
    const absl::string_view name = ExpectName();
    return Resolve(Named(Node::kFilter, name, Arguments(subject)),
                   FindFilter(name));
  }

  const Node* Test(const Node* subject) {
    const absl::string_view name = ExpectName();
    // One argument may follow without parentheses.
    const Token::Type next = Peek().type;
    const bool has_bare_argument =
        (next >= Token::kName && next <= Token::kFloat && !Sees("else") &&
         !Sees("or") && !Sees("and")) ||
        Sees("[") || Sees("{");
    Nodes parts = has_bare_argument ? Nodes{subject, Postfix(Primary())}
                                    : Arguments(subject);
    return Resolve(Named(Node::kTest, name, std::move(parts)), FindTest(name));
  }

  // Returns `first`, then the arguments in parentheses if there are any.
  Nodes Arguments(const Node* first) {
    Nodes parts = {first};
    if (!Accept("(")) return parts;
    EachUntil(")", [&] {
      if (Sees("*") || Sees("**")) {
        const absl::string_view stars = tokens_[at_++].text == "*" ? "*" : "**";
        parts.push_back(Named(Node::kSpread, stars, {Expression()}));
      } else if (Sees("=", 1)) {
        const absl::string_view name = ExpectName();
        Expect("=");
        parts.push_back(Named(Node::kNamed, name, {Expression()}));
      } else {
        if (parts.back()->type == Node::kNamed) Expected("a named argument");
        parts.push_back(Expression());
      }
    });
    return parts;
  }

  const Node* Postfix(const Node* node) {
    while (true) {
      if (Accept(".")) {
        node = Peek().type == Token::kInteger
                   ? Make(Node::kItem, {node, Primary()})
                   : Named(Node::kAttribute, ExpectName(), {node});
      } else if (Accept("[")) {
        node = Subscript(node);
        Expect("]");
      } else if (Sees("(")) {
        node = Make(Node::kCall, Arguments(node));
      } else {
        return node;
      }
    }
  }

  const Node* Subscript(const Node* object) {
    const auto bound = [this] {
      return Sees(":") || Sees("]") ? nullptr : Expression();
    };
    const Node* start = Sees(":") ? nullptr : Expression();
    if (!Accept(":")) return Make(Node::kItem, {object, start});
    return Make(Node::kSlice,
                {object, start, bound(), Accept(":") ? bound() : nullptr});
  }

  const Node* Primary() {
    if (Accept("true") || Accept("True")) return Constant(Value::Bool(true));
    if (Accept("false") || Accept("False")) return Constant(Value::Bool(false));
    if (Accept("none") || Accept("None")) return Constant(Value::None());
    if (Peek().type == Token::kName) return Variable();
    if (Peek().type == Token::kInteger || Peek().type == Token::kFloat)
      return Number();
    if (Peek().type == Token::kString) {
      std::string text;
      while (Peek().type == Token::kString) text += tokens_[at_++].text;
      return Constant(program_.strings.NewString(text));
    }
    if (Accept("(")) {
      const Node* inner = Sees(")") ? Make(Node::kTuple) : Tuple();
      Expect(")");
      return inner;
    }
    Nodes items;
    if (Accept("[")) {
      EachUntil("]", [&] { items.push_back(Expression()); });
      return Make(Node::kList, std::move(items));
    }
    if (!Accept("{")) Expected("an expression");
    EachUntil("}", [&] {
      items.push_back(Expression());
      Expect(":");
      items.push_back(Expression());
    });
    return Make(Node::kDict, std::move(items));
  }

  const Node* Number() {
    const Token& token = tokens_[at_++];
    if (double real = 0;
        token.type == Token::kFloat && absl::SimpleAtod(token.text, &real))
      return Constant(Value::Float(real));
    int64_t whole = 0;
    if (!absl::SimpleAtoi(token.text, &whole))
      Refuse("an integer beyond 64 bits");
    return Constant(Value::Int(whole));
  }

  Program& program_;
  const std::vector<Token> tokens_;
  size_t at_ = 0;
  int depth_ = 0;
  bool in_loop_ = false;
  absl::flat_hash_map<absl::string_view, int> indices_;
  // Unknown filters and tests. As in Jinja, those under a condition are struck
  // off, and fail only if they are reached.
  Nodes unknown_;
};

}  // namespace

void ParseProgram(Program& program) { Parser(program).Run(); }

}  // namespace anyshard::jinja
