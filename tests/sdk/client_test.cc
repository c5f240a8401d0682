#include "anyshard/client.h"

#include <atomic>
#include <functional>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "anyshard/v1/admin.grpc.pb.h"
#include "anyshard/v1/inference.grpc.pb.h"
#include "gmock/gmock.h"
#include "google/protobuf/text_format.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "gtest/gtest.h"

namespace anyshard {
namespace {

using ::testing::HasSubstr;

// Only turns a hang into a failure.
constexpr absl::Duration kPatience = absl::Minutes(1);

v1::GenerateResponse Response(const std::string& text) {
  v1::GenerateResponse response;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &response));
  return response;
}

std::string Authorization(const grpc::ServerContext& context) {
  const auto found = context.client_metadata().find("authorization");
  if (found == context.client_metadata().end()) return "none";
  return std::string(found->second.data(), found->second.size());
}

// Sends `script`, and then `ending`, or else waits for the client to leave.
struct FakeInference final : v1::Inference::Service {
  grpc::Status Generate(
      grpc::ServerContext* context, const v1::GenerateRequest* request,
      grpc::ServerWriter<v1::GenerateResponse>* writer) override {
    if (calls++ > 0 && later) return later(*request, *writer);
    if (accepts) context->AddInitialMetadata("anyshard-accepted", "1");
    for (const std::string& text : script) writer->Write(Response(text));
    if (ending) return *ending;
    while (!context->IsCancelled()) absl::SleepFor(absl::Milliseconds(2));
    client_left.Notify();
    return grpc::Status::CANCELLED;
  }
  grpc::Status Embed(grpc::ServerContext* /*context*/,
                     const v1::EmbedRequest* request,
                     v1::EmbedResponse* response) override {
    for (const v1::Prompt& input : request->inputs())
      response->add_embeddings()->add_values(
          static_cast<float>(input.text().size()));
    return grpc::Status::OK;
  }
  grpc::Status Tokenize(grpc::ServerContext* /*context*/,
                        const v1::TokenizeRequest* request,
                        v1::TokenizeResponse* response) override {
    for (const char c : request->prompt().text()) response->add_token_ids(c);
    return grpc::Status::OK;
  }
  grpc::Status Detokenize(grpc::ServerContext* /*context*/,
                          const v1::DetokenizeRequest* request,
                          v1::DetokenizeResponse* response) override {
    response->mutable_text()->assign(request->token_ids().begin(),
                                     request->token_ids().end());
    return grpc::Status::OK;
  }
  grpc::Status GetModelInfo(grpc::ServerContext* context,
                            const v1::GetModelInfoRequest* /*request*/,
                            v1::ModelInfo* info) override {
    info->set_name(Authorization(*context));
    return grpc::Status::OK;
  }

  std::vector<std::string> script = {"text: 'a'", "text: 'b'"};
  std::optional<grpc::Status> ending;
  bool accepts = false;
  // If set, answers all calls but the first.
  std::function<grpc::Status(const v1::GenerateRequest&,
                             grpc::ServerWriter<v1::GenerateResponse>&)>
      later;
  std::atomic<int> calls = 0;
  absl::Notification client_left;
};

struct FakeAdmin final : v1::Admin::Service {
  grpc::Status GetStatus(grpc::ServerContext* context,
                         const v1::GetStatusRequest* /*request*/,
                         v1::ClusterStatus* status) override {
    status->set_model(Authorization(*context));
    return grpc::Status::OK;
  }
  grpc::Status DrainWorker(grpc::ServerContext* context,
                           const v1::DrainWorkerRequest* request,
                           v1::DrainWorkerResponse* /*response*/) override {
    return {grpc::StatusCode::NOT_FOUND,
            absl::StrCat(request->id(), " ", Authorization(*context))};
  }
  grpc::Status LoadAdapter(grpc::ServerContext* /*context*/,
                           const v1::LoadAdapterRequest* request,
                           v1::AdapterStatus* status) override {
    status->set_name(request->name());
    return grpc::Status::OK;
  }
  grpc::Status UnloadAdapter(grpc::ServerContext* /*context*/,
                             const v1::UnloadAdapterRequest* request,
                             v1::UnloadAdapterResponse* /*response*/) override {
    return {grpc::StatusCode::NOT_FOUND, request->name()};
  }
  grpc::Status UpdateWeights(grpc::ServerContext* context,
                             const v1::UpdateWeightsRequest* /*request*/,
                             v1::UpdateWeightsResponse* response) override {
    response->set_version(Authorization(*context));
    return grpc::Status::OK;
  }
};

class ClientTest : public ::testing::Test {
 protected:
  // A test sets up the fakes first.
  Client Connect(ClientOptions options = {}) {
    int port = 0;
    server_ = grpc::ServerBuilder()
                  .AddListeningPort("127.0.0.1:0",
                                    grpc::InsecureServerCredentials(), &port)
                  .RegisterService(&inference_)
                  .RegisterService(&admin_)
                  .BuildAndStart();
    options.address = absl::StrCat("127.0.0.1:", port);
    return Client::Create(std::move(options)).value();
  }

  bool ServerSawClientLeave() {
    return inference_.client_left.WaitForNotificationWithTimeout(kPatience);
  }

  FakeInference inference_;
  FakeAdmin admin_;
  std::unique_ptr<grpc::Server> server_;
};

TEST_F(ClientTest, JoinsInterleavedChoices) {
  inference_.script = {
      "index: 1 reasoning: 'hm' token_ids: 7 prompt_token_ids: [1, 2]",
      "text: 'Hel' token_ids: 3",
      "index: 1 reasoning: 'm' tool_calls {id: 'x' name: 'f' arguments: '{'}",
      "index: 1 tool_calls {arguments: '}'} tool_calls {index: 1 name: 'g'}",
      "index: 1 token_ids: 8",
      "text: 'lo' token_ids: 4 stop_string: '!' usage {completion_tokens: 2}",
      "index: 1 finish_reason: FINISH_REASON_TOOL_CALLS"};
  inference_.ending = grpc::Status::OK;
  const auto choices = Connect().Generate({}).value();
  ASSERT_EQ(choices.size(), 2);
  EXPECT_EQ(choices[0].DebugString(),
            Response("text: 'Hello' token_ids: [3, 4] stop_string: '!' usage "
                     "{completion_tokens: 2}")
                .DebugString());
  EXPECT_EQ(choices[1].DebugString(),
            Response("index: 1 reasoning: 'hmm' token_ids: [7, 8] "
                     "prompt_token_ids: [1, 2] "
                     "tool_calls {id: 'x' name: 'f' arguments: '{}'} "
                     "tool_calls {index: 1 name: 'g'} "
                     "finish_reason: FINISH_REASON_TOOL_CALLS")
                .DebugString());
}

TEST_F(ClientTest, AFailureMidStreamKeepsTheServersWords) {
  inference_.ending =
      grpc::Status(grpc::StatusCode::UNAVAILABLE, "lost rank 1");
  EXPECT_EQ(
      Connect({.resume_timeout = absl::ZeroDuration()}).Generate({}).status(),
      absl::UnavailableError("lost rank 1"));
}

// The first call breaks, and unless a test says otherwise the others fail too.
class ResumingTest : public ClientTest {
 protected:
  ResumingTest() {
    inference_.ending = gone_;
    inference_.later = [this](const auto&, auto&) { return gone_; };
  }

  const grpc::Status gone_{grpc::StatusCode::UNAVAILABLE, "stopping"};
};

TEST_F(ResumingTest, AsksForWhatIsMissing) {
  inference_.script = {
      "index: 1 token_ids: 1 text: 'a' seed: 7 prompt_hash: 8 weight_version: "
      "'w' adapter_version: 'v'",
      "token_ids: 2 text: 'x' finish_reason: FINISH_REASON_STOP"};
  inference_.later = [&](const auto& request, auto& writer) -> grpc::Status {
    if (inference_.calls == 2)
      return {grpc::StatusCode::RESOURCE_EXHAUSTED, ""};
    if (inference_.calls == 3) {
      writer.Write(Response("index: 1 token_ids: 3 text: 'b'"));
      return grpc::Status::CANCELLED;
    }
    EXPECT_EQ(request.resume().ShortDebugString(),
              "choices { index: 1 token_ids: 1 token_ids: 3 } choices { "
              "finished: true } seed: 7 prompt_hash: 8 weight_version: \"w\" "
              "adapter_version: \"v\"");
    writer.Write(
        Response("index: 1 text: 'c' finish_reason: FINISH_REASON_STOP"));
    return gone_;  // Which no longer matters.
  };
  v1::GenerateRequest request;
  request.set_n(2);
  const auto choices = Connect().Generate(request).value();
  EXPECT_EQ(choices.at(0).text(), "x");
  EXPECT_EQ(choices.at(1).text(), "abc");
  EXPECT_EQ(inference_.calls, 4);
}

TEST_F(ResumingTest, ARefusalIsFinal) {
  inference_.script = {};
  EXPECT_EQ(Connect().Generate({}).status(),
            absl::UnavailableError("stopping"));
  EXPECT_EQ(inference_.calls, 1);
}

TEST_F(ResumingTest, AnAcceptedRequestIsRepeatedUntilTheTimeIsUp) {
  inference_.script = {};
  inference_.accepts = true;
  const absl::Status status =
      Connect({.resume_timeout = absl::Milliseconds(200)})
          .Generate({})
          .status();
  EXPECT_TRUE(absl::IsUnavailable(status));
  EXPECT_THAT(status.ToString(), HasSubstr("within 200ms: stopping"));
  EXPECT_GT(inference_.calls, 1);
}

TEST_F(ResumingTest, OtherWeightsEndTheStream) {
  inference_.later = [](const auto&, auto&) {
    return grpc::Status(grpc::StatusCode::FAILED_PRECONDITION, "other weights");
  };
  EXPECT_EQ(Connect().Generate({}).status(),
            absl::FailedPreconditionError("other weights"));
}

TEST_F(ResumingTest, TheCallsOwnTimeoutHolds) {
  const auto result = Connect({.resume_timeout = absl::InfiniteDuration()})
                          .Generate({}, {.timeout = absl::Milliseconds(300)});
  EXPECT_EQ(result.status().code(), absl::StatusCode::kDeadlineExceeded);
}

TEST_F(ResumingTest, AnotherThreadCancelsDuringAnOutage) {
  ResponseStream stream =
      Connect({.resume_timeout = absl::InfiniteDuration()}).Stream({});
  ASSERT_TRUE(stream.Next() && stream.Next());
  const std::jthread canceller([&] {
    while (inference_.calls < 3) absl::SleepFor(absl::Milliseconds(2));
    stream.Cancel();
  });
  EXPECT_FALSE(stream.Next());
  EXPECT_EQ(stream.status().code(), absl::StatusCode::kCancelled);
}

TEST_F(ClientTest, DroppingAStreamWithUnreadMessagesCancelsIt) {
  const Client client = Connect();
  EXPECT_EQ(client.Stream({}).Next().value().text(), "a");
  EXPECT_TRUE(ServerSawClientLeave());
}

TEST_F(ClientTest, AnotherThreadCancelsAStreamThatOutlivedItsClient) {
  ResponseStream stream = Connect().Stream({});
  ASSERT_TRUE(stream.Next() && stream.Next());
  const std::jthread canceller([&stream] { stream.Cancel(); });
  EXPECT_FALSE(stream.Next());
  EXPECT_FALSE(stream.Next());
  EXPECT_EQ(stream.status().code(), absl::StatusCode::kCancelled);
  EXPECT_TRUE(ServerSawClientLeave());
}

TEST_F(ClientTest, ATimeoutEndsAStream) {
  const auto result =
      Connect().Generate({}, {.timeout = absl::Milliseconds(100)});
  EXPECT_EQ(result.status().code(), absl::StatusCode::kDeadlineExceeded);
}

TEST_F(ClientTest, Embeds) {
  v1::EmbedRequest request;
  request.add_inputs()->set_text("hi");
  EXPECT_THAT(Connect().Embed(request).value().embeddings(0).values(),
              ::testing::ElementsAre(2));
}

TEST_F(ClientTest, TokenizesAndDetokenizes) {
  const Client client = Connect();
  v1::TokenizeRequest text;
  text.mutable_prompt()->set_text("hi");
  v1::DetokenizeRequest ids;
  *ids.mutable_token_ids() = client.Tokenize(text).value().token_ids();
  EXPECT_THAT(ids.token_ids(), ::testing::ElementsAre('h', 'i'));
  EXPECT_EQ(client.Detokenize(ids).value().text(), "hi");
}

TEST_F(ClientTest, EachServiceGetsItsOwnSecret) {
  const Client client = Connect({.api_key = "key", .admin_key = "token"});
  EXPECT_EQ(client.GetModelInfo().value().name(), "Bearer key");
  EXPECT_EQ(client.GetStatus().value().model(), "Bearer token");
  v1::DrainWorkerRequest drain;
  drain.set_id(7);
  EXPECT_EQ(client.DrainWorker(drain).status(),
            absl::NotFoundError("7 Bearer token"));
  EXPECT_EQ(Connect({.api_key = "key"}).GetStatus().value().model(),
            "Bearer key");
}

TEST(ClientOptionsTest, MalformedOnesAreRefused) {
  for (const char* address :
       {"", "localhost", ":1", "localhost:0", "localhost:65536", "[::1]",
        "http://localhost:8000"})
    EXPECT_THAT(Client::Create({.address = address}).status().ToString(),
                HasSubstr("HOST:PORT"))
        << address;
  EXPECT_THAT(Client::Create({.address = "localhost:1", .api_key = "key\n"})
                  .status()
                  .ToString(),
              HasSubstr("line break"));
  const auto refusal = [](const ClientOptions& options) {
    return Client::Create(options).status().ToString();
  };
  EXPECT_THAT(refusal({.resume_timeout = absl::Seconds(-1)}),
              HasSubstr("resume_timeout"));
  EXPECT_THAT(refusal({.tls = {.authority = "missing.pem"}}),
              HasSubstr("missing.pem cannot be read"));
  EXPECT_THAT(refusal({.tls = {.authority = "/dev/null"}}), HasSubstr("PEM"));
  EXPECT_THAT(refusal({.tls = {.key = "key.pem"}}), HasSubstr("together"));
}

TEST_F(ClientTest, ChangesWeightsWithTheAdminKey) {
  const Client client = Connect({.api_key = "key", .admin_key = "token"});
  v1::LoadAdapterRequest load;
  load.set_name("sql");
  EXPECT_EQ(client.LoadAdapter(load).value().name(), "sql");
  v1::UnloadAdapterRequest unload;
  unload.set_name("other");
  EXPECT_EQ(client.UnloadAdapter(unload).status(),
            absl::NotFoundError("other"));
  EXPECT_EQ(client.UpdateWeights({}).value().version(), "Bearer token");
}

}  // namespace
}  // namespace anyshard
