// A JSON Schema with its references and combinations worked out: a graph that
// says which values to write. Every one of them satisfies the schema, though
// not every value that does so is among them.

#ifndef ANYSHARD_COORDINATOR_GRAMMAR_SHAPE_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_SHAPE_H_

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "coordinator/grammar/pattern.h"
#include "coordinator/text/jinja/value.h"

namespace anyshard::grammar {

struct Shape;

// Null, a boolean, a number or a string.
struct Constant {
  jinja::Value value;
};

struct Number {
  bool is_free() const { return !least && !most && multiple_of == 0; }

  bool is_integer = false;
  // Both are included. Whole if it is an integer, and otherwise in millionths.
  std::optional<double> least, most;
  int64_t multiple_of = 0;  // Only for an integer without bounds.
};

struct String {
  bool is_free() const { return !pattern && length == Count(); }

  std::optional<Pattern> pattern;  // It keeps to the length by itself.
  Count length;
};

struct Array {
  std::vector<const Shape*> first;  // It may end within these.
  const Shape* rest = nullptr;      // Null if nothing follows them.
  Count size;
};

struct Object {
  struct Property {
    absl::string_view name;
    const Shape* shape;  // Null if it is never written.
    bool required;
  };

  std::vector<Property> properties;  // In the order in which they are written.
  // Entries that may follow them, under other names. Null if there are none.
  const Shape* other_key = nullptr;
  const Shape* other_value = nullptr;
  Count others;
};

using Alternative = std::variant<Constant, Number, String, Array, Object>;

struct Shape {
  std::vector<Alternative> alternatives;
  bool is_any = false;  // Every JSON value is among them.
  std::string path;     // Where it was first met, for messages.
};

// The first is the root. Each that can be reached from there has a value.
using Shapes = std::deque<Shape>;

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_SHAPE_H_
