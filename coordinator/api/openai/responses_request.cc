#include "coordinator/api/openai/responses_request.h"

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/units.h"
#include "coordinator/api/dialect/json_text.h"

namespace anyshard::api {
namespace {

using jinja::Value;

// As much as a body may hold, since a short one can name many stored items.
constexpr int64_t kMaxRecalledBytes = 16 * kMiB;
constexpr size_t kMaxNamespaceBytes = 256;

// What needs OpenAI's own servers, with a hint for each.
constexpr std::pair<const char*, const char*> kHostedResponseFields[] = {
    {"background", "stream the response instead"},
    {"conversation", "use previous_response_id"},
    {"prompt", "send instructions and input"},
    {"context_management", "shorten the conversation in the client"},
    {"moderation", "leave it out"},
};

// The fields that a response repeats, and its value for one that is absent.
constexpr std::pair<const char*, const char*> kEchoedFields[] = {
    {"instructions", "null"},
    {"previous_response_id", "null"},
    {"tools", "[]"},
    {"tool_choice", R"("auto")"},
    {"text", R"({"format":{"type":"text"}})"},
    {"reasoning", "null"},
    {"max_output_tokens", "null"},
    {"temperature", "null"},
    {"top_p", "null"},
    {"metadata", "{}"},
};

class ResponsesReader {
 public:
  ResponsesReader(const RequestBody& body, ResponseStore& store,
                  frontend::Tenant tenant, ResponsesCall& call)
      : body_(body), store_(store), tenant_(tenant), call_(call), chat_(body) {}

  void Read() {
    RefuseHosted();
    call_.store = body_["store"].AsBool().value_or(true);
    // They hold for this response alone, and so are not stored with the input.
    if (const RequestField given = body_["instructions"];
        given.present() && !given.String().empty())
      chat_.Start("system").texts = {given.String()};
    chat_.Clear("instructions");
    ReadPrevious(body_["previous_response_id"]);
    ReadInput(body_["input"]);
    ForEachItem(body_["tools"],
                [&](const RequestField& tool) { ReadTool(tool); });
    ReadToolChoice(body_["tool_choice"]);
    chat_.SetFormat(body_["text"]["format"]);
    // Chat knows this name too, but takes a negative value for no limit.
    body_["max_output_tokens"].AsInt(1);
    chat_.Finish(call_, recalled_bytes_);

    for (const auto& [name, fallback] : kEchoedFields) {
      AppendItem(
          call_.echo, Quoted(name), ":",
          body_[name].present() ? JsonText(body_[name].value()) : fallback);
    }
    absl::StrAppendFormat(
        &call_.echo,
        R"(,"parallel_tool_calls":%s,"store":%s,"truncation":"disabled")",
        call_.parallel_calls ? "true" : "false",
        call_.store ? "true" : "false");
  }

 private:
  void RefuseHosted() const {
    for (const auto& [name, hint] : kHostedResponseFields) {
      if (body_[name].AsksForSomething()) body_[name].Refuse(hint);
    }
    // The other things that it may ask for do not arise here.
    ForEachItem(body_["include"], [](const RequestField& extra) {
      if (extra.String() == "message.output_text.logprobs")
        extra.Refuse("use /v1/chat/completions");
    });
  }

  void ReadPrevious(const RequestField& id) {
    if (!id.present()) return;
    const auto previous = store_.Find(tenant_, id.String());
    if (!previous.ok()) return id.Fail(previous.status());
    std::string items = (*previous)->input;
    for (const std::string& item : (*previous)->output) AppendItem(items, item);
    Recall(id, items);
  }

  // Reads the stored `items` that `field` names.
  void Recall(const RequestField& field, absl::string_view items) {
    recalled_bytes_ += std::ssize(items);
    if (recalled_bytes_ > kMaxRecalledBytes) {
      return field.Fail(
          absl::StrCat("brings what the request recalls past the limit of ",
                       FormatBytes(kMaxRecalledBytes)));
    }
    const absl::StatusOr<Value> list = jinja::ValueFromJson(
        absl::StrCat("[", items, "]"), "what is stored", *body_.arena);
    if (!list.ok()) return field.Fail(list.status());
    ForEachItem(RequestField(*list, body_.error),
                [&](const RequestField& item) { ReadItem(item); });
  }

  void ReadInput(const RequestField& input) {
    if (input.is_string()) {
      const Value message = chat_.Object(
          {{"role", Value::String("user")}, {"content", input.value()}});
      return ReadItem(RequestField(message, body_.error));
    }
    if (input.is_list()) {
      ForEachItem(input, [&](const RequestField& item) { ReadItem(item); });
    } else if (input.present() || chat_.messages().empty()) {
      input.Expected("a string or a list of items");
    }
    if (chat_.messages().empty()) input.Fail("holds no message");
  }

  void ReadItem(const RequestField& item) {
    std::string type = item["type"].Text();
    if (type.empty())
      type = item["id"].present() && !item["role"].present() ? "item_reference"
                                                             : "message";
    if (type == "item_reference") {
      const absl::StatusOr<std::string> stored =
          store_.FindOutputItem(tenant_, item["id"].String());
      return stored.ok() ? Recall(item, *stored) : item.Fail(stored.status());
    }
    if (type == "message") {
      ReadMessage(item);
    } else if (type == "reasoning") {
      // Another server's item may have only a summary.
      ForEachItem(item[item["content"].Size() > 0 ? "content" : "summary"],
                  [&](const RequestField& part) {
                    chat_.AddReasoning(part["text"].String());
                  });
    } else if (type == "function_call") {
      chat_.AddCall(item["call_id"].String(),
                    JoinedName(item["namespace"], item["name"]),
                    Value::String(item["arguments"].String()));
    } else if (type == "function_call_output") {
      chat_.AddResult(item["call_id"].String(), ReadTexts(item["output"]));
    } else {
      item["type"].Refuse("only messages, reasoning and function calls are");
    }
    if (call_.store) AppendItem(call_.input, JsonText(item.value()));
  }

  // The items of one response make one turn of the assistant's.
  void ReadMessage(const RequestField& item) {
    const absl::string_view role = item["role"].String();
    if (role != "user" && role != "assistant" && role != "system" &&
        role != "developer")
      item["role"].Expected("user, assistant, system or developer");
    if (!item["content"].present())
      item["content"].Expected("a string or a list");
    ChatBuilder::Message& message =
        role == "assistant" ? chat_.Continue(role) : chat_.Start(role);
    for (const absl::string_view text : ReadTexts(item["content"]))
      message.texts.push_back(text);
  }

  absl::string_view JoinedName(const RequestField& space,
                               const RequestField& name) {
    if (!space.present()) return ReadName(name);
    // It is repeated for each of its functions.
    if (space.String().size() > kMaxNamespaceBytes) {
      space.Fail(absl::StrCat("is longer than the limit of ",
                              kMaxNamespaceBytes, " bytes"));
    }
    return chat_.Keep(absl::StrCat(space.String(), "__", ReadName(name)));
  }

  void ReadTool(const RequestField& tool) {
    if (tool["type"].String() != "namespace") {
      ExpectFunction(tool);
      return chat_.AddTool(ReadName(tool["name"]), tool, tool["parameters"]);
    }
    const std::string space(ReadName(tool["name"]));
    ForEachItem(tool["tools"], [&](const RequestField& member) {
      ExpectFunction(member);
      const absl::string_view name = JoinedName(tool["name"], member["name"]);
      chat_.AddTool(name, member, member["parameters"]);
      call_.namespaced[name] = {space, member["name"].Text()};
    });
  }

  static void ExpectFunction(const RequestField& tool) {
    if (tool["type"].String() != "function")
      tool["type"].Refuse("only functions are, which the client runs");
  }

  Value ChosenFunction(const RequestField& tool) {
    ExpectFunction(tool);
    return chat_.FunctionNamed(JoinedName(tool["namespace"], tool["name"]));
  }

  // Its strings are those of Chat.
  void ReadToolChoice(const RequestField& choice) {
    if (!choice.is_object()) return;
    if (choice["type"].String() != "allowed_tools")
      return chat_.Set("tool_choice", ChosenFunction(choice));
    std::vector<Value> tools;
    ForEachItem(choice["tools"], [&](const RequestField& tool) {
      tools.push_back(ChosenFunction(tool));
    });
    const Value allowed =
        chat_.Object({{"mode", Value::String(choice["mode"].String())},
                      {"tools", body_.arena->NewList(tools)}});
    chat_.Set("tool_choice", chat_.Object({{"type", choice["type"].value()},
                                           {"allowed_tools", allowed}}));
  }

  const RequestBody& body_;
  ResponseStore& store_;
  const frontend::Tenant tenant_;
  ResponsesCall& call_;
  ChatBuilder chat_;
  int64_t recalled_bytes_ = 0;
};

}  // namespace

absl::StatusOr<ResponsesCall> ParseResponses(const std::string& body,
                                             ResponseStore& store,
                                             frontend::Tenant tenant) {
  return ParseBody<ResponsesCall>(
      body, [&](const RequestBody& fields, ResponsesCall& call) {
        ResponsesReader(fields, store, tenant, call).Read();
      });
}

}  // namespace anyshard::api
