#include "common/hub/connection.h"

#include <curl/curl.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/units.h"

namespace anyshard::hub {
namespace {

using CurlLong = long;  // NOLINT(google-runtime-int): the type libcurl takes.

constexpr size_t kMaxResponseHeaders = 256;
constexpr CurlLong kMaxConnectSeconds = 30;
constexpr CurlLong kMaxRedirects = 10;
constexpr int kMaxAttempts = 5;
// The hub counts requests in windows of five minutes.
constexpr int64_t kMaxWaitSeconds = 3600;

// From a header such as `"api";r=0;t=55`: the seconds until every quota that is
// used up has been renewed.
int64_t SecondsToRenewal(absl::string_view header) {
  int64_t longest = 0;
  for (const absl::string_view quota : absl::StrSplit(header, ',')) {
    const std::vector<absl::string_view> fields =
        absl::StrSplit(quota, absl::ByAnyChar("; "), absl::SkipEmpty());
    if (!absl::c_linear_search(fields, "r=0")) continue;
    for (absl::string_view field : fields) {
      int64_t seconds = 0;
      if (absl::ConsumePrefix(&field, "t=") &&
          absl::SimpleAtoi(field, &seconds))
        longest = std::max(longest, seconds);
    }
  }
  return longest;
}

}  // namespace

absl::string_view HubResponse::Header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? absl::string_view() : found->second;
}

std::string HubResponse::Summary() const {
  const absl::string_view message = Header("x-error-message").substr(0, 300);
  return absl::StrCat("HTTP ", code, message.empty() ? "" : ", ", message);
}

struct HubConnection::Request {
  std::string path;
  const DownloadSink* sink = nullptr;  // Null for a HEAD request.
  int64_t offset = 0;
  std::string range;
};

// Collects what libcurl receives for one request.
class HubConnection::Transfer {
 public:
  Transfer(const Request& request, const std::vector<std::string>& own_origins)
      : response{.offset = request.offset},
        sink_(request.sink),
        own_origins_(own_origins) {}

  void StartAt(const std::string& url) {
    origin_ = OriginOf(url);
    own_redirect.clear();
  }

  // Returns whether to go on, as does OnBody.
  bool OnHeader(absl::string_view line) {
    auto& headers = response.headers;
    line = absl::StripAsciiWhitespace(line);
    if (absl::StartsWith(line, "HTTP/")) {
      if (!absl::SimpleAtoi(line.substr(line.find(' ') + 1, 3), &response.code))
        return false;
      // What the hub said of the file outlasts its redirects.
      std::erase_if(headers, [](const auto& header) {
        return !absl::StartsWith(header.first, "x-linked-") &&
               header.first != "x-repo-commit";
      });
    } else if (!line.empty()) {
      const std::pair<absl::string_view, absl::string_view> field =
          absl::StrSplit(line, absl::MaxSplits(':', 1));
      headers.emplace(absl::AsciiStrToLower(field.first),
                      absl::StripAsciiWhitespace(field.second));
    } else if (response.code / 100 == 3) {
      return OnRedirect();
    }
    return headers.size() <= kMaxResponseHeaders;
  }

  bool OnBody(absl::string_view bytes) {
    if (response.code != 200 && response.code != 206) return false;
    int64_t& offset = response.offset;
    if (!std::exchange(body_started_, true)) {
      absl::string_view range = response.Header("content-range");
      if (response.code == 200) {
        offset = 0;
      } else if (!absl::ConsumePrefix(&range, "bytes ") ||
                 !absl::SimpleAtoi(range.substr(0, range.find('-')), &offset)) {
        offset = -1;
      }
    }
    sink_status = (*sink_)(offset, bytes);
    if (sink_status.ok()) offset += std::ssize(bytes);
    return sink_status.ok();
  }

  template <bool (Transfer::*kMethod)(absl::string_view)>
  static size_t Callback(char* data, size_t /*one*/, size_t size, void* self) {
    return (static_cast<Transfer*>(self)->*kMethod)({data, size}) ? size : 0;
  }

  HubResponse response;
  absl::Status sink_status;
  // A URL at another of the hub's origins. libcurl keeps credentials from every
  // origin but the one that it started at, so it has to start again there.
  std::string own_redirect;

 private:
  bool OnRedirect() {
    response.described = sink_ == nullptr &&
                         response.headers.contains("x-linked-size") &&
                         response.headers.contains("x-linked-etag");
    if (response.described) return false;
    const std::string target(response.Header("location"));
    const std::string origin = OriginOf(target);
    if (origin.empty() || origin == origin_ ||
        !absl::c_linear_search(own_origins_, origin))
      return true;
    own_redirect = target;
    return false;
  }

  const DownloadSink* const sink_;
  const std::vector<std::string>& own_origins_;
  std::string origin_;
  bool body_started_ = false;
};

HubConnection::HubConnection(HubEnvironment environment)
    : environment_(std::move(environment)), server_(environment_.endpoint) {
  const size_t host = server_.find("://") + 3;
  if (const size_t at = server_.rfind('@'); at != std::string::npos)
    server_.erase(host, at + 1 - host);
}

absl::StatusOr<HubResponse> HubConnection::Head(const std::string& path) {
  return Send({.path = path});
}

absl::StatusOr<HubResponse> HubConnection::Get(const std::string& path,
                                               const DownloadSink& sink,
                                               int64_t offset,
                                               std::optional<int64_t> limit) {
  Request request = {.path = path, .sink = &sink, .offset = offset};
  if (offset > 0 || limit) request.range = absl::StrCat(offset, "-");
  if (limit) absl::StrAppend(&request.range, offset + *limit - 1);
  return Send(request);
}

absl::StatusOr<HubResponse> HubConnection::Send(const Request& request) {
  ASSIGN_OR_RETURN(HubResponse response, Follow(request, environment_.token));
  if (response.code != 401 || environment_.token.empty()) return response;
  // A token that has expired is refused even where none is needed.
  ASSIGN_OR_RETURN(HubResponse anonymous, Follow(request, ""));
  if (anonymous.code == 401 || anonymous.code == 403) return response;
  if (anonymous.code < 400) {
    LogWarning(
        "%s does not accept the token in use (%s), but the model is public: "
        "going on without it",
        server_, response.Summary());
    environment_.token.clear();
  }
  return anonymous;
}

absl::StatusOr<HubResponse> HubConnection::Follow(const Request& request,
                                                  const std::string& token) {
  Transfer transfer(request, environment_.own_origins);
  std::string url = environment_.endpoint + request.path;
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    RETURN_IF_ERROR(Perform(url, request, token, transfer));
    if (transfer.own_redirect.empty()) return std::move(transfer.response);
    url = transfer.own_redirect;
  }
  return absl::FailedPreconditionError(
      absl::StrFormat("%s redirects in a circle: check %s and any proxy",
                      server_, environment_.variables.endpoint));
}

absl::Status HubConnection::Perform(const std::string& url,
                                    const Request& request,
                                    const std::string& token,
                                    Transfer& transfer) {
  asked_wait_s_ = 0;
  if (environment_.offline) {
    return absl::FailedPreconditionError(
        "HF_HUB_OFFLINE forbids a download: unset it");
  }
  static const CURLcode initialized = curl_global_init(CURL_GLOBAL_DEFAULT);
  if (initialized == CURLE_OK && curl_ == nullptr)
    curl_.reset(curl_easy_init(), curl_easy_cleanup);
  CURL* const curl = curl_.get();
  if (curl == nullptr) return absl::InternalError("cannot start libcurl");

  // libcurl keeps Authorization and Cookie from any other host, port or scheme
  // that a redirect leads to.
  curl_slist* headers = curl_slist_append(nullptr, "Accept-Encoding: identity");
  if (!token.empty()) {
    headers =
        curl_slist_append(headers, ("Authorization: Bearer " + token).c_str());
    if (environment_.hub == Hub::kModelScope) {
      headers =
          curl_slist_append(headers, ("Cookie: m_session_id=" + token).c_str());
    }
  }
  const absl::Cleanup cleanup = [&] {
    curl_easy_reset(curl);
    curl_slist_free_all(headers);
  };
  transfer.StartAt(url);
  char detail[CURL_ERROR_SIZE] = "";
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "anyshard/" ANYSHARD_VERSION);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl, CURLOPT_MAXREDIRS, kMaxRedirects);
  curl_easy_setopt(
      curl, CURLOPT_REDIR_PROTOCOLS_STR,
      absl::StartsWithIgnoreCase(url, "https") ? "https" : "http,https");
  curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION,
                   &Transfer::Callback<&Transfer::OnHeader>);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION,
                   &Transfer::Callback<&Transfer::OnBody>);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kMaxConnectSeconds);
  if (!environment_.ca_file.empty())
    curl_easy_setopt(curl, CURLOPT_CAINFO, environment_.ca_file.c_str());
  if (!environment_.ca_folder.empty())
    curl_easy_setopt(curl, CURLOPT_CAPATH, environment_.ca_folder.c_str());
  if (request.sink == nullptr) {
    curl_easy_setopt(curl, CURLOPT_NOBODY, 1L);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT,
                     CurlLong{environment_.metadata_timeout_s});
  } else {
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, CurlLong{512 * kKiB});
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME,
                     CurlLong{environment_.download_timeout_s});
    if (!request.range.empty())
      curl_easy_setopt(curl, CURLOPT_RANGE, request.range.c_str());
  }

  const CURLcode result = curl_easy_perform(curl);
  RETURN_IF_ERROR(transfer.sink_status);
  const HubResponse& response = transfer.response;
  if (response.code >= 400) {
    curl_off_t retry_after = 0;
    curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &retry_after);
    asked_wait_s_ = std::max<int64_t>(
        retry_after, response.code == 429
                         ? SecondsToRenewal(response.Header("ratelimit"))
                         : 0);
    return absl::OkStatus();
  }
  if (result == CURLE_OK || response.described ||
      !transfer.own_redirect.empty())
    return absl::OkStatus();
  const std::string problem =
      absl::StrFormat("the request to %s failed (%s)", server_,
                      *detail != '\0' ? detail : curl_easy_strerror(result));
  if (result == CURLE_PEER_FAILED_VERIFICATION ||
      result == CURLE_SSL_CACERT_BADFILE) {
    return absl::FailedPreconditionError(
        problem +
        ": set REQUESTS_CA_BUNDLE, CURL_CA_BUNDLE or SSL_CERT_FILE (the first "
        "that is set counts) to a file of the certificates to trust");
  }
  return absl::UnavailableError(
      absl::StrCat(problem, ": check the network, HTTPS_PROXY and ",
                   environment_.variables.endpoint));
}

bool HubConnection::AwaitRetry(int failures) const {
  if (failures >= kMaxAttempts || asked_wait_s_ > kMaxWaitSeconds) return false;
  std::chrono::milliseconds pause(125 << failures);
  if (asked_wait_s_ > 0) {
    LogWarning("waiting for %d s, as %s asks", asked_wait_s_, server_);
    // The server may have rounded down.
    pause = std::chrono::seconds(asked_wait_s_ + 1);
  }
  std::this_thread::sleep_for(pause);
  return true;
}

absl::Status HubConnection::Refusal(const HubResponse& response) const {
  const int code = response.code;
  if (code == 408 || code == 429 || code >= 500) {
    return absl::UnavailableError(absl::StrFormat(
        "%s is failing or busy (%s): try again %s", server_, response.Summary(),
        asked_wait_s_ > 0 ? absl::StrCat("in ", asked_wait_s_, " s")
                          : "later"));
  }
  return absl::FailedPreconditionError(absl::StrFormat(
      "%s refused the request (%s): check %s, %s and any proxy", server_,
      response.Summary(), environment_.variables.endpoint,
      environment_.variables.token));
}

std::string UrlEscape(absl::string_view text, bool keep_slashes) {
  std::string out;
  for (const char c : text) {
    if (absl::ascii_isalnum(c) || absl::StrContains("-._~", c) ||
        (c == '/' && keep_slashes)) {
      out += c;
    } else {
      absl::StrAppendFormat(&out, "%%%02X", static_cast<uint8_t>(c));
    }
  }
  return out;
}

std::string OriginOf(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(),
                                                        curl_url_cleanup);
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK)
    return "";
  const auto part = [&](CURLUPart which) {
    char* text = nullptr;
    curl_url_get(parsed.get(), which, &text, CURLU_DEFAULT_PORT);
    const absl::Cleanup release = [text] { curl_free(text); };
    return absl::AsciiStrToLower(text != nullptr ? text : "");
  };
  return absl::StrCat(part(CURLUPART_SCHEME), "://", part(CURLUPART_HOST), ":",
                      part(CURLUPART_PORT));
}

}  // namespace anyshard::hub
