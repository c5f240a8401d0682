#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_ARGUMENT_TYPE_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_ARGUMENT_TYPE_H_

#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"
#include "coordinator/text/jinja/value.h"

namespace anyshard::chat {

// The JSON types that a schema allows an argument, for formats that write
// arguments as bare text.
class ArgumentType {
 public:
  ArgumentType() = default;  // Anything.
  static ArgumentType Nothing() { return ArgumentType(0); }
  static ArgumentType Only(jinja::Kind kind) { return ArgumentType(Bit(kind)); }
  static ArgumentType AllBut(jinja::Kind kind) {
    return ArgumentType(~Bit(kind));
  }

  ArgumentType operator|(ArgumentType other) const {
    return ArgumentType(kinds_ | other.kinds_);
  }
  ArgumentType operator&(ArgumentType other) const {
    return ArgumentType(kinds_ & other.kinds_);
  }
  bool operator==(const ArgumentType&) const = default;

  bool Allows(jinja::Kind kind) const { return (kinds_ & Bit(kind)) != 0; }
  bool is_only_string() const { return *this == Only(jinja::Kind::kString); }

  // The value that `text` stands for, as JSON.
  //
  // Where a string is allowed, `text` is one unless it is what a template would
  // write for another allowed value: JSON, and if `python_words` also True,
  // False or None. Where none is, any JSON or Python literal is read.
  std::string ToJson(absl::string_view text, bool python_words) const;

 private:
  explicit ArgumentType(uint32_t kinds) : kinds_(kinds) {}
  static uint32_t Bit(jinja::Kind kind) { return 1U << static_cast<int>(kind); }

  uint32_t kinds_ = UINT32_MAX;
};

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_ARGUMENT_TYPE_H_
