#include "coordinator/api/dialect/json_text.h"

#include <charconv>

namespace anyshard::api {

std::string ExactNumber(double number) {
  char digits[32];
  std::string text(digits, std::to_chars(digits, std::end(digits), number).ptr);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return text;
}

}  // namespace anyshard::api
