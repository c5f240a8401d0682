#include "coordinator/api/openai/admin_routes.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "coordinator/api/dialect/errors.h"
#include "coordinator/api/dialect/json_text.h"
#include "coordinator/api/openai/openai_request.h"

namespace anyshard::api {
namespace {

constexpr const char* kRelayHeaders[] = {"Origin", "Forwarded", "Via",
                                         "X-Forwarded-For", "X-Real-IP"};

template <typename Result>
frontend::Admin::Reply<Result> PlainReply(
    const std::shared_ptr<HttpExchange>& client, std::string text) {
  return
      [client, text = std::move(text)](const absl::StatusOr<Result>& result) {
        if (!result.ok()) return client->Reply(ErrorResponse(result.status()));
        client->Reply({.content_type = "text/plain; charset=utf-8",
                       .headers = {{"X-Content-Type-Options", "nosniff"}},
                       .body = text});
      };
}

// SGLang's clients read `success` and `message`, whatever the status.
HttpResponse UpdateReply(
    const absl::StatusOr<v1::UpdateWeightsResponse>& result) {
  if (result.ok()) {
    return {
        .body = absl::StrFormat(
            R"({"success":true,"message":"the weights are updated","weight_version":%s})",
            Quoted(result->version()))};
  }
  HttpResponse response = ErrorResponse(result.status());
  response.body.insert(1, absl::StrCat(R"("success":false,"message":)",
                                       Quoted(result.status().message()), ","));
  return response;
}

}  // namespace

absl::Status AuthorizeOperator(const HttpRequest& head,
                               const frontend::AccessPolicy& access) {
  const bool relayed =
      std::any_of(std::begin(kRelayHeaders), std::end(kRelayHeaders),
                  [&](const char* name) { return !head.Header(name).empty(); });
  return access.AdmitOperator(head.over_loopback && !relayed,
                              head.Header("Authorization"));
}

absl::Status ServeLoadAdapter(frontend::Admin& admin, const std::string& body,
                              const std::shared_ptr<HttpExchange>& client) {
  ASSIGN_OR_RETURN(const v1::LoadAdapterRequest request,
                   ParseLoadAdapter(body));
  admin.LoadAdapter(request, PlainReply<v1::AdapterStatus>(
                                 client, "Success: the adapter " +
                                             request.name() + " is loaded."));
  return absl::OkStatus();
}

absl::Status ServeUnloadAdapter(frontend::Admin& admin, const std::string& body,
                                const std::shared_ptr<HttpExchange>& client) {
  ASSIGN_OR_RETURN(const v1::UnloadAdapterRequest request,
                   ParseUnloadAdapter(body));
  admin.UnloadAdapter(
      request,
      PlainReply<v1::UnloadAdapterResponse>(
          client, "Success: the adapter " + request.name() + " is unloaded."));
  return absl::OkStatus();
}

absl::Status ServeUpdateWeights(frontend::Admin& admin, const std::string& body,
                                const std::shared_ptr<HttpExchange>& client) {
  const auto reply =
      [client](const absl::StatusOr<v1::UpdateWeightsResponse>& result) {
        client->Reply(UpdateReply(result));
      };
  if (const auto request = ParseUpdateWeights(body); request.ok()) {
    admin.UpdateWeights(*request, reply);
  } else {
    reply(request.status());
  }
  return absl::OkStatus();
}

}  // namespace anyshard::api
