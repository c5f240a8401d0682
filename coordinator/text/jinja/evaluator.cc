// Walks the tree of a parsed template.

#include <algorithm>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "coordinator/text/jinja/error.h"
#include "coordinator/text/jinja/print.h"
#include "coordinator/text/jinja/program.h"

namespace anyshard::jinja {
namespace {

enum class Flow { kOnward, kBreak, kContinue };

struct Loop {
  const Node& node;
  Value::Items items;
  // A loop's condition sees what its body has done to namespaces, so items are
  // tested no sooner than they are needed.
  size_t tested = 0;
  std::vector<Value> passed;
  size_t index = 0;
};

class Evaluator {
 public:
  Evaluator(const Program& program, const Dict& variables, Arena& arena)
      : arena_(arena) {
    for (const absl::string_view name : program.variables) {
      const Value* given = variables.Find(Value::String(name));
      const Builtin* builtin = FindGlobal(name);
      globals_.push_back(given != nullptr     ? *given
                         : builtin != nullptr ? NewFunction(*builtin, {}, arena)
                                              : Value::Undefined(name));
    }
  }

  std::string Run(const Node& root) {
    std::string out;
    try {
      Scope scope(*this, nullptr);
      Execute(root, scope, out);
    } catch (Error& error) {
      error.line = line_;
      throw;
    }
    return out;
  }

 private:
  // Lives on the stack. Macros and `loop` refer to theirs by its serial number,
  // since a namespace can carry them past its end.
  struct Scope {
    Scope(Evaluator& evaluator, Scope* outer)
        : live(evaluator.live_),
          parent(outer),
          serial(evaluator.next_serial_++) {
      live.push_back(this);
    }
    Scope(const Scope&) = delete;
    ~Scope() { live.pop_back(); }

    std::vector<Scope*>& live;
    Scope* const parent;
    const uint32_t serial;
    Loop* loop = nullptr;
    absl::InlinedVector<std::pair<int, Value>, 4> variables;
  };

  Scope& ScopeOf(Value value) const {
    const auto found = std::partition_point(
        live_.begin(), live_.end(),
        [&](const Scope* scope) { return scope->serial < value.size(); });
    if (found == live_.end() || (*found)->serial != value.size()) {
      Fail(
          "using a macro or a loop after the end of its block is not "
          "supported");
    }
    return **found;
  }

  Value* FindLocal(Scope& scope, int variable) {
    arena_.Spend(scope.variables.size() / 16);
    for (auto& [index, value] : scope.variables) {
      if (index == variable) return &value;
    }
    return nullptr;
  }

  Value LookUp(int variable, Scope& innermost) {
    size_t levels = 0;
    for (Scope* scope = &innermost; scope != nullptr; scope = scope->parent) {
      if (++levels % 8 == 0) arena_.Spend(1);
      if (const Value* value = FindLocal(*scope, variable)) return *value;
    }
    return globals_[variable];
  }

  void Assign(const Node& target, Value value, Scope& scope) {
    if (target.type == Node::kVariable) {
      if (Value* old = FindLocal(scope, target.variable)) {
        *old = value;
      } else {
        scope.variables.emplace_back(target.variable, value);
      }
    } else if (target.type == Node::kAttribute) {
      const Value object = Eval(*target.children[0], scope);
      if (!object.is(Kind::kNamespace))
        Fail("only a namespace can be assigned to, not ", Describe(object));
      arena_.Set(object.as<Dict>(), AsKey(Value::String(target.name), arena_),
                 value);
    } else {
      const Arena::Level level(arena_);
      const Value::Items items = Iterate(value, arena_);
      if (items.size() != target.children.size())
        Fail("cannot unpack ", items.size(), " items into ",
             target.children.size());
      arena_.Spend(items.size());
      for (size_t i = 0; i < items.size(); ++i)
        Assign(*target.children[i], items[i], scope);
    }
  }

  // Statements.

  Flow Execute(const Node& node, Scope& scope, std::string& out) {
    const Arena::Level level(arena_);
    const auto& parts = node.children;
    switch (node.type) {
      case Node::kBody:
        for (const Node* statement : parts) {
          if (const Flow flow = Execute(*statement, scope, out);
              flow != Flow::kOnward)
            return flow;
        }
        break;
      case Node::kOutput:
        AppendStr(Eval(*parts[0], scope), out, arena_);
        break;
      case Node::kIf:
        for (size_t i = 0; i + 1 < parts.size(); i += 2) {
          if (IsTrue(Eval(*parts[i], scope)))
            return Execute(*parts[i + 1], scope, out);
        }
        if (parts.back() != nullptr) return Execute(*parts.back(), scope, out);
        break;
      case Node::kFor:
        return ExecuteFor(node, scope, out);
      case Node::kSet:
        Assign(*parts[0], Eval(*parts[1], scope), scope);
        break;
      case Node::kWith:
        return ExecuteWith(node, scope, out);
      case Node::kMacro:
        Assign(*parts[0], Value::Of(Kind::kMacro, &node, scope.serial), scope);
        break;
      default:
        return node.type == Node::kBreak ? Flow::kBreak : Flow::kContinue;
    }
    return Flow::kOnward;
  }

  // Functions with large frames stay out of line, to keep recursion cheap.
  [[gnu::noinline]] Flow ExecuteWith(const Node& node, Scope& outer,
                                     std::string& out) {
    Scope scope(*this, &outer);
    for (size_t i = 0; i + 1 < node.children.size(); i += 2)
      Assign(*node.children[i], Eval(*node.children[i + 1], outer), scope);
    return Execute(*node.children.back(), scope, out);
  }

  [[gnu::noinline]] Flow ExecuteFor(const Node& node, Scope& outer,
                                    std::string& out) {
    Loop loop = {node, Iterate(Eval(*node.children[1], outer), arena_)};
    Scope scope(*this, &outer);
    scope.loop = &loop;
    // Jinja runs the else block unless some round reached the body's end.
    bool finished_a_round = false;
    for (; loop.index < LoopItems(scope, loop.index + 1).size(); ++loop.index) {
      scope.variables = {{Program::kLoopVariable,
                          Value::Of(Kind::kLoop, nullptr, scope.serial)}};
      Assign(*node.children[0], LoopItems(scope, 0)[loop.index], scope);
      const Flow flow = Execute(*node.children[3], scope, out);
      if (flow == Flow::kBreak) break;
      finished_a_round |= flow == Flow::kOnward;
    }
    if (finished_a_round || node.children[4] == nullptr) return Flow::kOnward;
    Scope otherwise(*this, &outer);
    return Execute(*node.children[4], otherwise, out);
  }

  // The items of the loop of `scope`: at least `wanted`, if there are as many.
  Value::Items LoopItems(Scope& scope, size_t wanted) {
    Loop& loop = *scope.loop;
    const Node* condition = loop.node.children[2];
    if (condition == nullptr) return loop.items;
    while (loop.passed.size() < wanted && loop.tested < loop.items.size()) {
      const Value item = loop.items[loop.tested++];
      Scope trial(*this, scope.parent);
      Assign(*loop.node.children[0], item, trial);
      if (IsTrue(Eval(*condition, trial))) loop.passed.push_back(item);
    }
    return loop.passed;
  }

  [[gnu::noinline]] Value LoopAttribute(Scope& scope, absl::string_view name) {
    const size_t index = scope.loop->index;
    const auto position = static_cast<int64_t>(index);
    if (name == "index0") return Value::Int(position);
    if (name == "index") return Value::Int(position + 1);
    if (name == "first") return Value::Bool(index == 0);
    if (name == "depth" || name == "depth0") return Value::Int(name == "depth");
    if (name == "previtem" && index > 0) return LoopItems(scope, 0)[index - 1];
    if (name == "last" || name == "nextitem") {
      const Value::Items items = LoopItems(scope, index + 2);
      if (name == "last") return Value::Bool(index + 1 == items.size());
      if (index + 1 < items.size()) return items[index + 1];
    }
    if (name == "length" || name == "revindex" || name == "revindex0") {
      const int64_t length = std::ssize(LoopItems(scope, SIZE_MAX));
      return Value::Int(name == "length"
                            ? length
                            : length - position - (name == "revindex0"));
    }
    if (name == "cycle" || name == "changed")
      Fail("loop.", name, " is not supported");
    return Value::Undefined(name);
  }

  // Expressions.

  Value Eval(const Node& node, Scope& scope) {
    line_ = node.line;
    const Arena::Level level(arena_);
    const auto& parts = node.children;
    switch (node.type) {
      case Node::kConstant:
        return node.constant;
      case Node::kVariable:
        return LookUp(node.variable, scope);
      case Node::kAttribute:
        return Attribute(Eval(*parts[0], scope), node.name);
      case Node::kItem: {
        const Value object = Eval(*parts[0], scope);
        const Value key = Eval(*parts[1], scope);
        return object.is(Kind::kLoop) ? Attribute(object, AsText(key))
                                      : GetItem(object, key, arena_);
      }
      case Node::kNot:
        return Value::Bool(!IsTrue(Eval(*parts[0], scope)));
      case Node::kSign: {
        const Value operand = Eval(*parts[0], scope);
        if (!operand.is_number())
          Fail(Describe(operand), " cannot have a sign");
        return Apply(Operator::kMultiply, operand, node.constant, arena_);
      }
      case Node::kAnd:
      case Node::kOr: {
        const Value left = Eval(*parts[0], scope);
        return IsTrue(left) == (node.type == Node::kOr)
                   ? left
                   : Eval(*parts[1], scope);
      }
      case Node::kBinary: {
        const Value left = Eval(*parts[0], scope);
        return Apply(node.op, left, Eval(*parts[1], scope), arena_);
      }
      case Node::kComparison: {
        Value left = Eval(*parts[0], scope);
        for (size_t i = 1; i < parts.size(); ++i) {
          const Value right = Eval(*parts[i]->children[0], scope);
          if (!IsTrue(Apply(parts[i]->op, left, right, arena_)))
            return Value::Bool(false);
          left = right;
        }
        return Value::Bool(true);
      }
      case Node::kConditional: {
        const Node* chosen = parts[IsTrue(Eval(*parts[0], scope)) ? 1 : 2];
        return chosen != nullptr ? Eval(*chosen, scope) : Value();
      }
      case Node::kCapture:
        return Capture(node, scope);
      case Node::kCall:
      case Node::kFilter:
      case Node::kTest:
        return EvalCall(node, scope);
      default:
        return EvalCollection(node, scope);
    }
  }

  Value Attribute(Value object, absl::string_view name) {
    return object.is(Kind::kLoop) ? LoopAttribute(ScopeOf(object), name)
                                  : GetAttribute(object, name, arena_);
  }

  [[gnu::noinline]] Value Capture(const Node& node, Scope& outer) {
    Scope scope(*this, &outer);
    std::string out;
    Execute(*node.children[0], scope, out);
    return arena_.NewString(out);
  }

  [[gnu::noinline]] Value EvalCollection(const Node& node, Scope& scope) {
    absl::InlinedVector<Value, 4> parts;
    for (const Node* child : node.children)
      parts.push_back(child != nullptr ? Eval(*child, scope) : Value::None());
    if (node.type == Node::kSlice)
      return Slice(parts[0], parts[1], parts[2], parts[3], arena_);
    if (node.type != Node::kDict)
      return arena_.NewList(
          parts, node.type == Node::kList ? Kind::kList : Kind::kTuple);
    Dict& dict = arena_.NewDict();
    for (size_t i = 0; i < parts.size(); i += 2)
      arena_.Set(dict, AsKey(parts[i], arena_), parts[i + 1]);
    return Value::Object(dict);
  }

  [[gnu::noinline]] Value EvalCall(const Node& node, Scope& scope) {
    const Node& head = *node.children[0];
    const bool is_method =
        node.type == Node::kCall && head.type == Node::kAttribute;
    Value self = Eval(is_method ? *head.children[0] : head, scope);
    const Builtin* builtin =
        is_method ? FindMethod(self, head.name) : node.builtin;
    if (is_method && builtin == nullptr) {
      const Value member = Attribute(self, head.name);
      if (member.is(Kind::kUndefined))
        Fail("the method '", head.name, "' is not supported on ",
             Describe(self));
      self = member;
    } else if (is_method && builtin->function == nullptr) {
      Fail("the method '", head.name,
           "' is not allowed, since a template cannot change ", Describe(self));
    }

    absl::InlinedVector<Value, 3> positional;
    std::vector<NamedArgument> named;
    for (const Node* argument : std::span(node.children).subspan(1)) {
      if (argument->type == Node::kNamed) {
        named.emplace_back(argument->name, Eval(*argument->children[0], scope));
      } else if (argument->type != Node::kSpread) {
        positional.push_back(Eval(*argument, scope));
      } else {
        Spread(argument->name, Eval(*argument->children[0], scope), positional,
               named);
      }
    }
    line_ = node.line;
    const Call call = {arena_, builtin != nullptr ? builtin->name : head.name,
                       self, positional, named};
    if (builtin != nullptr) return builtin->function(call);
    if (node.type != Node::kCall)
      Fail(node.type == Node::kFilter ? "the filter '" : "the test '",
           node.name, "' is not supported");
    if (self.is(Kind::kFunction)) return CallFunction(self, call);
    if (!self.is(Kind::kMacro)) Fail("cannot call ", Describe(self));
    return CallMacro(call);
  }

  void Spread(absl::string_view stars, Value value,
              absl::InlinedVector<Value, 3>& positional,
              std::vector<NamedArgument>& named) {
    if (stars == "**" && !value.is_dict())
      Fail("** needs a mapping, not ", Describe(value));
    const Value::Items items = Iterate(value, arena_);
    // Paid for like text, since the arguments of calls under way add up.
    arena_.SpendOnText(items.size() * sizeof(NamedArgument));
    for (const Value item : items) {
      if (stars == "*") {
        positional.push_back(item);
      } else {
        named.emplace_back(AsText(item), GetItem(value, item, arena_));
      }
    }
  }

  [[gnu::noinline]] Value CallMacro(const Call& call) {
    const auto& parts = call.self.as<const Node>().children;
    std::vector<absl::string_view> names;
    for (size_t i = 2; i < parts.size(); i += 2)
      names.push_back(parts[i]->name);
    std::vector<Argument> arguments(names.size());
    call.BindTo(names, arguments);

    Scope scope(*this, &ScopeOf(call.self));
    for (size_t i = 0; i < names.size(); ++i) {
      const Node* fallback = parts[3 + 2 * i];
      if (!arguments[i] && fallback != nullptr)
        arguments[i] = Eval(*fallback, scope);
      Assign(*parts[2 + 2 * i],
             arguments[i].value_or(Value::Undefined(names[i])), scope);
    }
    std::string out;
    Execute(*parts[1], scope, out);
    return arena_.NewString(out);
  }

  Arena& arena_;
  std::vector<Value> globals_;  // By the index of the variable.
  std::vector<Scope*> live_;    // By rising serial number.
  uint32_t next_serial_ = 0;
  int line_ = 1;
};

}  // namespace

std::string Evaluate(const Program& program, const Dict& variables,
                     Arena& arena) {
  return Evaluator(program, variables, arena).Run(*program.root);
}

}  // namespace anyshard::jinja
