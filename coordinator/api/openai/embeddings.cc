#include "coordinator/api/openai/embeddings.h"

#include <bit>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "coordinator/api/dialect/errors.h"
#include "coordinator/api/dialect/foreign_fields.h"
#include "coordinator/api/dialect/generate_fields.h"
#include "coordinator/api/dialect/json_text.h"

namespace anyshard::api {
namespace {

// vLLM's options for the vectors, and the one value that each may have here.
constexpr std::pair<const char*, const char*> kFixedOptions[] = {
    {"embed_dtype", "float32"},
    {"endianness", "little"},
};

void ReadEmbeddings(const RequestBody& given, EmbeddingsCall& call) {
  const RequestBody body = Translated(given);
  call.model = body["model"].Text();
  if (body["messages"].present()) body["messages"].Refuse("send text as input");
  for (frontend::Prompt& prompt : ReadPrompts(body, "input"))
    *call.settings.add_inputs() = std::move(prompt.message);
  if (const auto v = body["dimensions"].AsInt(1))
    call.settings.set_dimensions(*v);
  ReadAdmission(body, call.settings);

  const std::string format = body["encoding_format"].Text();
  call.base64 = format == "base64";
  if (!call.base64 && !format.empty() && format != "float")
    body["encoding_format"].Expected("float or base64");
  for (const auto& [name, only] : kFixedOptions) {
    const std::string value = body[name].Text();
    if (!value.empty() && value != only && value != "native")
      body[name].Refuse(absl::StrCat("use ", only));
  }
  for (const char* name : {"normalize", "use_activation"}) {
    if (body[name].present())
      body[name].Refuse(
          "the checkpoint's modules.json says whether vectors are normalized");
  }
}

void AppendVector(const v1::Embedding& embedding, bool base64,
                  std::string& out) {
  const auto& values = embedding.values();
  if (base64) {
    static_assert(std::endian::native == std::endian::little);
    const absl::string_view bytes(reinterpret_cast<const char*>(values.data()),
                                  values.size() * sizeof(float));
    return absl::StrAppend(&out, "\"", absl::Base64Escape(bytes), "\"");
  }
  out += '[';
  for (const float value : values) AppendItem(out, ExactNumber(value));
  out += ']';
}

std::string EmbeddingsReply(const v1::EmbedResponse& response,
                            absl::string_view model, bool base64) {
  std::string out = R"({"object":"list","data":[)";
  for (int i = 0; i < response.embeddings_size(); ++i) {
    AppendItem(out, R"({"object":"embedding","index":)", i, R"(,"embedding":)");
    AppendVector(response.embeddings(i), base64, out);
    out += '}';
  }
  const int tokens = response.usage().prompt_tokens();
  absl::StrAppendFormat(
      &out, R"(],"model":%s,"usage":{"prompt_tokens":%d,"total_tokens":%d}%s})",
      Quoted(model), tokens, tokens, VersionMembers(response));
  return out;
}

}  // namespace

absl::StatusOr<EmbeddingsCall> ParseEmbeddings(const std::string& body) {
  return ParseBody<EmbeddingsCall>(body, ReadEmbeddings);
}

void StartEmbeddings(frontend::Frontend& frontend, EmbeddingsCall call,
                     frontend::Tenant tenant,
                     const std::shared_ptr<HttpExchange>& client) {
  auto done = [client, model = call.model,
               base64 = call.base64](absl::StatusOr<v1::EmbedResponse> result) {
    if (!result.ok()) {
      HttpResponse error = ErrorResponse(result.status());
      error.refusal.clear();  // The frontend has counted and logged it.
      return client->Reply(std::move(error));
    }
    const auto response =
        std::make_shared<v1::EmbedResponse>(*std::move(result));
    client->RunOnPool(
        static_cast<int64_t>(response->ByteSizeLong()),
        [client, response, model, base64] {
          client->Reply({.body = EmbeddingsReply(*response, model, base64)});
        });
  };
  client->OnAbandon(
      frontend.Embed(std::move(call.settings), std::move(done), tenant));
}

}  // namespace anyshard::api
