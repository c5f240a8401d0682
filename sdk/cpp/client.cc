#include "anyshard/client.h"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <map>
#include <mutex>
#include <system_error>
#include <type_traits>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "anyshard/v1/admin.grpc.pb.h"
#include "anyshard/v1/inference.grpc.pb.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"
#include "sdk/cpp/resumption.h"

namespace anyshard {
inline namespace sdk {
namespace {

// The coordinator sends this header once it has taken a request.
constexpr char kAcceptedHeader[] = "anyshard-accepted";
constexpr absl::Duration kCancelPoll = absl::Milliseconds(50);

absl::Time SteadyNow() {
  return absl::UnixEpoch() +
         absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

// gRPC aborts the process on any other header.
bool FitsInHeader(absl::string_view secret) {
  return std::all_of(secret.begin(), secret.end(), absl::ascii_isprint);
}

// Leaves `pem` empty if `path` is. gRPC itself would only fail to connect.
absl::Status ReadPem(const std::string& path, absl::string_view field,
                     absl::string_view label, std::string& pem) {
  constexpr size_t kMaxBytes = 4 << 20;
  if (path.empty()) return absl::OkStatus();
  const auto refuse = [&](const auto&... why) {
    return absl::InvalidArgumentError(
        absl::StrCat("the TLS ", field, " ", path, why...));
  };
  std::string text(kMaxBytes, '\0');
  const auto close = [](std::FILE* file) { std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(
      std::fopen(path.c_str(), "rbe"));
  if (file != nullptr)
    text.resize(std::fread(text.data(), 1, text.size(), file.get()));
  if (file == nullptr || std::ferror(file.get()) != 0)
    return refuse(" cannot be read: ", std::generic_category().message(errno));
  if (text.size() == kMaxBytes ||
      !absl::StrContains(text, absl::StrCat(label, "-----"))) {
    return refuse(" must be a PEM file of under 4 MiB with a ",
                  absl::AsciiStrToLower(label));
  }
  if (field == "key" &&
      (absl::StrContains(text, "ENCRYPTED PRIVATE KEY-----") ||
       absl::StrContains(text, "4,ENCRYPTED")))
    return refuse(" has a passphrase: remove it with `openssl pkey`");
  pem = std::string(absl::StripPrefix(text, "\xEF\xBB\xBF"));
  return absl::OkStatus();
}

bool IsOn(const ClientTls& tls) {
  return tls.enabled || !tls.authority.empty() || !tls.certificate.empty() ||
         !tls.key.empty() || !tls.server_name.empty();
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> Credentials(
    const ClientTls& tls) {
  if (!IsOn(tls)) return grpc::InsecureChannelCredentials();
  if (tls.certificate.empty() != tls.key.empty()) {
    return absl::InvalidArgumentError(
        "a TLS certificate and its key must be given together");
  }
  grpc::SslCredentialsOptions pems;
  absl::Status status =
      ReadPem(tls.authority, "authority", "CERTIFICATE", pems.pem_root_certs);
  status.Update(ReadPem(tls.certificate, "certificate", "CERTIFICATE",
                        pems.pem_cert_chain));
  status.Update(ReadPem(tls.key, "key", "PRIVATE KEY", pems.pem_private_key));
  if (!status.ok()) return status;
  return grpc::SslCredentials(pems);
}

std::shared_ptr<grpc::Channel> NewChannel(
    const ClientOptions& options,
    const std::shared_ptr<grpc::ChannelCredentials>& credentials) {
  grpc::ChannelArguments arguments;
  if (!options.tls.server_name.empty())
    arguments.SetSslTargetNameOverride(options.tls.server_name);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  // By default a restarted server could go unnoticed for two minutes, and a new
  // address for half a minute.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 250);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2'000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 2'000);
  // Or a new client would fail until another one's pause between reconnections
  // had passed.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // Pings tell a silent server from a request that is waiting its turn. The
  // coordinator permits one every 5 seconds.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 10'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 10'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // The logprobs of a long prompt come in one message.
  arguments.SetMaxReceiveMessageSize(-1);
  return grpc::CreateCustomChannel(absl::StrCat("dns:///", options.address),
                                   credentials, arguments);
}

void Prepare(grpc::ClientContext& context, const std::string& secret,
             CallOptions options) {
  if (!secret.empty()) context.AddMetadata("authorization", "Bearer " + secret);
  context.set_deadline(absl::ToChronoTime(absl::Now() + options.timeout));
}

void Append(v1::GenerateResponse part, v1::GenerateResponse& whole) {
  whole.mutable_text()->append(part.text());
  whole.mutable_reasoning()->append(part.reasoning());
  auto& calls = *whole.mutable_tool_calls();
  for (const v1::ToolCallDelta& fragment : part.tool_calls()) {
    const auto call = std::find_if(
        calls.rbegin(), calls.rend(),
        [&](const auto& known) { return known.index() == fragment.index(); });
    if (call == calls.rend()) {
      *calls.Add() = fragment;
    } else {
      call->mutable_arguments()->append(fragment.arguments());
    }
  }
  // Protobuf's own rules suit the rest: lists grow, and the last value wins.
  part.clear_text();
  part.clear_reasoning();
  part.clear_tool_calls();
  whole.MergeFrom(part);
}

}  // namespace

// gRPC would take a URL for a host name, and a missing port for 443.
absl::Status CheckAddress(absl::string_view address) {
  const size_t colon = address.rfind(':');
  int port = 0;
  if (colon != absl::string_view::npos && colon > 0 &&
      !absl::StrContains(address, '/') &&
      absl::SimpleAtoi(address.substr(colon + 1), &port) && port > 0 &&
      port <= 65535) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat("the coordinator's address must be HOST:PORT with its gRPC "
                   "port, such as ",
                   ClientOptions().address, ", not \"", address, "\""));
}

class Client::Connection {
 public:
  Connection(ClientOptions options,
             const std::shared_ptr<grpc::ChannelCredentials>& credentials)
      : options_(std::move(options)),
        channel_(NewChannel(options_, credentials)),
        inference_(channel_),
        admin_(channel_) {}

  std::unique_ptr<grpc::ClientReader<v1::GenerateResponse>> Generate(
      grpc::ClientContext& context, const v1::GenerateRequest& request,
      CallOptions options) {
    Prepare(context, options_.api_key, options);
    return inference_.Generate(&context, request);
  }

  template <typename Stub, typename Request, typename Reply>
  absl::StatusOr<Reply> Unary(grpc::Status (Stub::*method)(grpc::ClientContext*,
                                                           const Request&,
                                                           Reply*),
                              const Request& request, CallOptions options) {
    grpc::ClientContext context;
    Reply reply;
    grpc::Status status;
    if constexpr (std::is_same_v<Stub, v1::Admin::Stub>) {
      // A server without an admin key takes an API key from its own machine.
      Prepare(
          context,
          options_.admin_key.empty() ? options_.api_key : options_.admin_key,
          options);
      status = (admin_.*method)(&context, request, &reply);
    } else {
      Prepare(context, options_.api_key, options);
      status = (inference_.*method)(&context, request, &reply);
    }
    if (!status.ok()) return Explain(status);
    return reply;
  }

  absl::Duration resume_timeout() const { return options_.resume_timeout; }

  // Waits for at most `limit`. Unlike a sleep, this lends gRPC the thread to
  // connect with, for which it would otherwise wait up to 5 seconds.
  void Reconnect(absl::Duration limit) {
    channel_->WaitForStateChange(channel_->GetState(/*try_to_connect=*/true),
                                 absl::ToChronoTime(absl::Now() + limit));
  }

  absl::Status Explain(const grpc::Status& status) const {
    const auto code = static_cast<absl::StatusCode>(status.error_code());
    if (code == absl::StatusCode::kDeadlineExceeded) {
      return absl::DeadlineExceededError(
          absl::StrCat("the call to ", options_.address, " ran out of time"));
    }
    // A coordinator that is reached but not ready gives its own reason. When
    // pings go unanswered, calls fail before the channel does.
    if (code == absl::StatusCode::kUnavailable &&
        (channel_->GetState(false) != GRPC_CHANNEL_READY ||
         absl::StrContains(status.error_message(), "keepalive"))) {
      return absl::UnavailableError(absl::StrCat(
          "no coordinator answers at ", options_.address,
          ": check that it is running and that this is its gRPC port",
          IsOn(options_.tls)
              ? ", with TLS and a certificate that is trusted here ("
              : ", without TLS (",
          status.error_message(), ")"));
    }
    return absl::Status(code, status.error_message());
  }

 private:
  const ClientOptions options_;
  const std::shared_ptr<grpc::Channel> channel_;
  v1::Inference::Stub inference_;
  v1::Admin::Stub admin_;
};

// One Generate call after another, until the stream has ended.
class ResponseStream::Call {
 public:
  Call(std::shared_ptr<Client::Connection> connection,
       const v1::GenerateRequest& request, CallOptions options)
      : connection_(std::move(connection)),
        deadline_(SteadyNow() + options.timeout),
        resumption_(request, connection_->resume_timeout()) {
    Start();
  }

  ~Call() {
    if (reader_ == nullptr) return;
    context_->TryCancel();
    // gRPC holds back the status until what has arrived is read.
    for (v1::GenerateResponse unwanted; reader_->Read(&unwanted);) {
    }
    reader_->Finish();
  }

  std::optional<v1::GenerateResponse> Next() {
    while (reader_ != nullptr) {
      if (v1::GenerateResponse response; reader_->Read(&response)) {
        resumption_.OnMessage(response);
        return response;
      }
      status_ = connection_->Explain(reader_->Finish());
      reader_.reset();
      if (!status_.ok() && AwaitNextTry()) Start();
    }
    return std::nullopt;
  }

  const absl::Status& status() const { return status_; }

  void Cancel() {
    const std::lock_guard lock(mutex_);
    cancelled_ = true;
    context_->TryCancel();
  }

 private:
  void Start() {
    {
      const std::lock_guard lock(mutex_);
      context_ = std::make_unique<grpc::ClientContext>();
      if (cancelled_) context_->TryCancel();
    }
    status_ = absl::OkStatus();
    reader_ = connection_->Generate(*context_, resumption_.request(),
                                    {.timeout = deadline_ - SteadyNow()});
  }

  // False if the stream ends here, with `status_`.
  bool AwaitNextTry() {
    std::optional<absl::Duration> pause = absl::ZeroDuration();
    if (!cancelled_) {
      const bool accepted =
          context_->GetServerInitialMetadata().count(kAcceptedHeader) > 0;
      pause = resumption_.OnFailure(status_, accepted, SteadyNow());
    }
    if (!pause) return false;
    const absl::Time end = std::min(SteadyNow() + *pause, deadline_);
    while (!cancelled_ && SteadyNow() < end)
      connection_->Reconnect(std::min(kCancelPoll, end - SteadyNow()));
    if (cancelled_) {
      status_ = absl::CancelledError("the stream was cancelled");
    } else if (end == deadline_) {
      status_ = absl::DeadlineExceededError(absl::StrCat(
          "the stream broke, and ran out of time: ", status_.message()));
    } else {
      return true;
    }
    return false;
  }

  const std::shared_ptr<Client::Connection> connection_;
  const absl::Time deadline_;
  Resumption resumption_;
  std::mutex mutex_;  // Keeps Cancel apart from a change of context.
  std::atomic<bool> cancelled_ = false;
  std::unique_ptr<grpc::ClientContext> context_;
  // Null once the stream has ended.
  std::unique_ptr<grpc::ClientReader<v1::GenerateResponse>> reader_;
  absl::Status status_;
};

ResponseStream::ResponseStream(std::unique_ptr<Call> call)
    : call_(std::move(call)) {}
ResponseStream::ResponseStream(ResponseStream&&) noexcept = default;
ResponseStream& ResponseStream::operator=(ResponseStream&&) noexcept = default;
ResponseStream::~ResponseStream() = default;

std::optional<v1::GenerateResponse> ResponseStream::Next() {
  return call_->Next();
}

const absl::Status& ResponseStream::status() const { return call_->status(); }

void ResponseStream::Cancel() { call_->Cancel(); }

Client::Client(std::shared_ptr<Connection> connection)
    : connection_(std::move(connection)) {}

absl::StatusOr<Client> Client::Create(ClientOptions options) {
  if (absl::Status status = CheckAddress(options.address); !status.ok())
    return status;
  if (!FitsInHeader(options.api_key) || !FitsInHeader(options.admin_key)) {
    return absl::InvalidArgumentError(
        "an API key or admin key must be printable ASCII: look for a stray "
        "line break");
  }
  if (options.resume_timeout < absl::ZeroDuration()) {
    return absl::InvalidArgumentError(
        "resume_timeout must not be negative; zero turns resuming off");
  }
  const auto credentials = Credentials(options.tls);
  if (!credentials.ok()) return credentials.status();
  return Client(std::make_shared<Connection>(std::move(options), *credentials));
}

ResponseStream Client::Stream(const v1::GenerateRequest& request,
                              CallOptions options) const {
  return ResponseStream(
      std::make_unique<ResponseStream::Call>(connection_, request, options));
}

absl::StatusOr<std::vector<v1::GenerateResponse>> Client::Generate(
    const v1::GenerateRequest& request, CallOptions options) const {
  std::map<int, v1::GenerateResponse> by_index;
  ResponseStream stream = Stream(request, options);
  while (std::optional<v1::GenerateResponse> part = stream.Next()) {
    v1::GenerateResponse& whole = by_index[part->index()];
    Append(*std::move(part), whole);
  }
  if (!stream.status().ok()) return stream.status();
  std::vector<v1::GenerateResponse> choices;
  choices.reserve(by_index.size());
  for (auto& [index, choice] : by_index) choices.push_back(std::move(choice));
  return choices;
}

absl::StatusOr<v1::EmbedResponse> Client::Embed(const v1::EmbedRequest& request,
                                                CallOptions options) const {
  return connection_->Unary(&v1::Inference::Stub::Embed, request, options);
}

absl::StatusOr<v1::TokenizeResponse> Client::Tokenize(
    const v1::TokenizeRequest& request, CallOptions options) const {
  return connection_->Unary(&v1::Inference::Stub::Tokenize, request, options);
}

absl::StatusOr<v1::DetokenizeResponse> Client::Detokenize(
    const v1::DetokenizeRequest& request, CallOptions options) const {
  return connection_->Unary(&v1::Inference::Stub::Detokenize, request, options);
}

absl::StatusOr<v1::ModelInfo> Client::GetModelInfo(CallOptions options) const {
  return connection_->Unary(&v1::Inference::Stub::GetModelInfo,
                            v1::GetModelInfoRequest(), options);
}

absl::StatusOr<v1::ClusterStatus> Client::GetStatus(CallOptions options) const {
  return connection_->Unary(&v1::Admin::Stub::GetStatus, v1::GetStatusRequest(),
                            options);
}

absl::StatusOr<v1::DrainWorkerResponse> Client::DrainWorker(
    const v1::DrainWorkerRequest& request, CallOptions options) const {
  return connection_->Unary(&v1::Admin::Stub::DrainWorker, request, options);
}

absl::StatusOr<v1::AdapterStatus> Client::LoadAdapter(
    const v1::LoadAdapterRequest& request, CallOptions options) const {
  return connection_->Unary(&v1::Admin::Stub::LoadAdapter, request, options);
}

absl::StatusOr<v1::UnloadAdapterResponse> Client::UnloadAdapter(
    const v1::UnloadAdapterRequest& request, CallOptions options) const {
  return connection_->Unary(&v1::Admin::Stub::UnloadAdapter, request, options);
}

absl::StatusOr<v1::UpdateWeightsResponse> Client::UpdateWeights(
    const v1::UpdateWeightsRequest& request, CallOptions options) const {
  return connection_->Unary(&v1::Admin::Stub::UpdateWeights, request, options);
}

}  // namespace sdk
}  // namespace anyshard
