// A parsed template.

#ifndef ANYSHARD_COORDINATOR_TEXT_JINJA_PROGRAM_H_
#define ANYSHARD_COORDINATOR_TEXT_JINJA_PROGRAM_H_

#include <deque>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/operators.h"
#include "coordinator/text/jinja/value.h"

namespace anyshard::jinja {

struct Node {
  // The comments list the children. Those marked "?" may be null.
  enum Type {
    // Expressions.
    kConstant,     // None; has `constant`.
    kVariable,     // None; has `name` and `variable`.
    kList,         // The items.
    kTuple,        // The items.
    kDict,         // Keys and values in turn.
    kAttribute,    // Object; has `name`.
    kItem,         // Object, key.
    kSlice,        // Object, start?, stop?, step?.
    kCall,         // Function, arguments.
    kFilter,       // Subject, arguments; has `name` and, if known, `builtin`.
    kTest,         // As kFilter.
    kNamed,        // The value of the argument `name`.
    kSpread,       // The operand of * or **, which is `name`.
    kNot,          // Operand.
    kSign,         // Operand; `constant` is 1 or -1.
    kAnd,          // Left, right.
    kOr,           // Left, right.
    kBinary,       // Left, right; has `op`.
    kComparison,   // Operand, then a kOperand for each link of a < b < c.
    kOperand,      // Right side; has `op`.
    kConditional,  // Condition, then, else?.
    kCapture,      // A body, whose output is the value.

    // Statements.
    kBody,    // Statements.
    kOutput,  // Expression.
    kIf,      // Conditions and bodies in turn, then else?.
    kFor,     // Target, iterable, condition?, body, else?.
    kSet,     // Target, value. Targets are variables, attributes and tuples.
    kWith,    // Targets and values in turn, then a body.
    kMacro,   // Variable, body, then parameters and defaults? in turn.
    kBreak,
    kContinue,
  };

  Type type;
  int line = 0;
  int height = 1;
  int variable = 0;  // An index into Program::variables.
  Operator op = Operator::kAdd;
  absl::string_view name;
  Value constant;
  const Builtin* builtin = nullptr;
  std::vector<const Node*> children;
};

struct Program {
  static constexpr int kLoopVariable = 0;

  std::string source;
  Arena strings;
  std::deque<Node> nodes;
  std::vector<absl::string_view> variables;
  const Node* root = nullptr;
};

// Fills in `program` from its source. Throws Error.
void ParseProgram(Program& program);

// Throws Error.
std::string Evaluate(const Program& program, const Dict& variables,
                     Arena& arena);

}  // namespace anyshard::jinja

#endif  // ANYSHARD_COORDINATOR_TEXT_JINJA_PROGRAM_H_
