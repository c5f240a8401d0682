// The part of Jinja that chat templates use, behaving as Python's jinja2 does
// in the environment that transformers sets up: immutable values, trim_blocks,
// lstrip_blocks, break and continue, raise_exception, strftime_now, a tojson
// that is json.dumps, and a generation tag that only renders its body.
//
// Refused by name: the tags that reach other templates, call blocks, recursive
// loops, and the filters, tests and methods missing from the tables in
// filters.cc, predicates.cc and methods.cc. Integers have 64 bits, and ranges
// and the views of a dict are lists. limits.h bounds time and memory.

#ifndef ANYSHARD_COORDINATOR_TEXT_JINJA_TEMPLATE_H_
#define ANYSHARD_COORDINATOR_TEXT_JINJA_TEMPLATE_H_

#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace anyshard::jinja {

class Arena;
class Dict;
struct Program;

// Immutable, thread-safe and cheap to copy.
class Template {
 public:
  // Errors are InvalidArgument, and give the line.
  static absl::StatusOr<Template> Parse(absl::string_view source);

  // `variables` are data, and never evaluated. Fails with InvalidArgument and
  // the template's own words if it calls raise_exception, ResourceExhausted at
  // a limit, and otherwise FailedPrecondition; the last two give the line.
  absl::StatusOr<std::string> Render(const Dict& variables, Arena& arena) const;

  const std::string& source() const;

 private:
  explicit Template(std::shared_ptr<const Program> program)
      : program_(std::move(program)) {}

  std::shared_ptr<const Program> program_;
};

}  // namespace anyshard::jinja

#endif  // ANYSHARD_COORDINATOR_TEXT_JINJA_TEMPLATE_H_
