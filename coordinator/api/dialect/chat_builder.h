// Responses and Messages are read by putting them into Chat's words.

#ifndef ANYSHARD_COORDINATOR_API_DIALECT_CHAT_BUILDER_H_
#define ANYSHARD_COORDINATOR_API_DIALECT_CHAT_BUILDER_H_

#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "coordinator/api/dialect/generate_fields.h"
#include "coordinator/api/dialect/request_body.h"

namespace anyshard::api {

// A request of one choice, whose reply is a list of blocks.
struct BlockCall : GenerateCall {
  bool stream = false;
  bool shows_reasoning = true;
  bool parallel_calls = true;
};

// The text of one part of a message. Refuses any other part by its type.
absl::string_view ReadTextPart(const RequestField& part);
// Those of `content`, which is a string, a list of parts, or absent.
std::vector<absl::string_view> ReadTexts(const RequestField& content);
// A string that is not empty.
absl::string_view ReadName(const RequestField& field);

// Builds a Chat request out of the fields of another. Those that it neither
// sets nor clears keep their meaning in Chat, so `seed` or `top_k` work in
// every API. All text that it is given must live as long as the body's arena.
class ChatBuilder {
 public:
  struct Message {
    absl::string_view role;
    std::vector<absl::string_view> texts;
    std::string reasoning;
    std::vector<jinja::Value> calls;
    jinja::Value call_id;  // Of a tool's result.
  };

  explicit ChatBuilder(const RequestBody& body);

  void Set(absl::string_view name, jinja::Value value);
  void Clear(absl::string_view name) { Set(name, jinja::Value::None()); }
  // Leaves out the members that are nothing.
  jinja::Value Object(
      std::initializer_list<std::pair<const char*, jinja::Value>> members);
  absl::string_view Keep(absl::string_view text);  // Copies it into the arena.

  // Start adds a message. Continue does so unless the last one has this role.
  Message& Start(absl::string_view role);
  Message& Continue(absl::string_view role);
  const std::vector<Message>& messages() const { return messages_; }

  void AddReasoning(absl::string_view text);
  // `arguments` are an object or its text.
  void AddCall(absl::string_view id, absl::string_view name,
               jinja::Value arguments);
  void AddResult(absl::string_view call_id,
                 std::vector<absl::string_view> texts);

  // `tool` has its description and strictness, and `parameters` its schema.
  void AddTool(absl::string_view name, const RequestField& tool,
               const RequestField& parameters);
  // {"type": "function", "function": {"name": name}}, as tool_choice has it.
  jinja::Value FunctionNamed(absl::string_view name);
  // `format` has a type and, for json_schema, a schema beside it.
  void SetFormat(const RequestField& format);

  // Reads the result, unless there has been an error. `more_bytes` of it came
  // from elsewhere than the body.
  void Finish(BlockCall& call, int64_t more_bytes = 0);

 private:
  jinja::Value ValueOf(const Message& message);

  const RequestBody& body_;
  jinja::Arena& arena_;
  jinja::Dict& fields_;
  std::vector<Message> messages_;
  std::vector<jinja::Value> tools_;
};

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_DIALECT_CHAT_BUILDER_H_
