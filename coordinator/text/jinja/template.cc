#include "coordinator/text/jinja/template.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "coordinator/text/jinja/error.h"
#include "coordinator/text/jinja/program.h"
#include "coordinator/text/unicode.h"

namespace anyshard::jinja {
namespace {

std::string WithLine(const Error& error) {
  return absl::StrCat("line ", error.line, ": ", error.message);
}

}  // namespace

absl::StatusOr<Template> Template::Parse(absl::string_view source) {
  if (source.size() > kMaxTemplateBytes) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the template has %d bytes, more than the limit of %d",
                        source.size(), kMaxTemplateBytes));
  }
  if (const std::optional<size_t> at = text::FindInvalidUtf8(source)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "line %d: the text is not UTF-8: save it as UTF-8",
        1 + std::count(source.begin(), source.begin() + *at, '\n')));
  }
  auto program = std::make_shared<Program>();
  program->source = std::string(source);
  try {
    ParseProgram(*program);
  } catch (const Error& error) {
    return absl::InvalidArgumentError(WithLine(error));
  }
  return Template(std::move(program));
}

absl::StatusOr<std::string> Template::Render(const Dict& variables,
                                             Arena& arena) const {
  try {
    return Evaluate(*program_, variables, arena);
  } catch (const Error& error) {
    const bool raised = error.code == absl::StatusCode::kInvalidArgument;
    return absl::Status(error.code, raised ? error.message : WithLine(error));
  }
}

const std::string& Template::source() const { return program_->source; }

}  // namespace anyshard::jinja
