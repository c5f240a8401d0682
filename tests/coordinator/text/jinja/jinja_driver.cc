// Renders each line {"template": ..., "variables": {...}} of standard input,
// and prints a line with the status code and, in hex, the output or the
// message.

#include <iostream>
#include <string>

#include "absl/strings/escaping.h"
#include "common/base/status.h"
#include "coordinator/text/jinja/from_json.h"
#include "coordinator/text/jinja/template.h"

namespace anyshard::jinja {
namespace {

absl::StatusOr<std::string> Run(const std::string& line) {
  Arena arena;
  ASSIGN_OR_RETURN(const Value job, ValueFromJson(line, "the job", arena));
  ASSIGN_OR_RETURN(const Template parsed,
                   Template::Parse(job["template"].text()));
  return parsed.Render(job["variables"].dict(), arena);
}

}  // namespace
}  // namespace anyshard::jinja

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    const absl::StatusOr<std::string> out = anyshard::jinja::Run(line);
    std::cout << out.status().raw_code() << ':'
              << absl::BytesToHexString(out.ok() ? *out
                                                 : out.status().message())
              << '\n';
  }
}
