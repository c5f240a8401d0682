#ifndef ANYSHARD_COMMON_HUB_CONNECTION_H_
#define ANYSHARD_COMMON_HUB_CONNECTION_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/hub/environment.h"

namespace anyshard::hub {

// Receives the bytes at `offset` in a file. An error ends the download.
using DownloadSink =
    std::function<absl::Status(int64_t offset, absl::string_view bytes)>;

// The last answer to a request, after its redirects.
struct HubResponse {
  // Empty if there is none. `name` is in lower case.
  absl::string_view Header(const std::string& name) const;
  // Such as "HTTP 401, Invalid credentials".
  std::string Summary() const;

  int code = 0;
  std::map<std::string, std::string> headers;
  // A redirect gave the file's size and ETag, and so was not followed.
  bool described = false;
  int64_t offset = 0;  // In the file, of the end of the body.
};

// HTTP to a hub. The token goes to the hub's own origins alone, and is dropped
// if the hub refuses it but serves without it. A request is OK if the server
// answered, whatever it said, and Unavailable if another attempt is worth
// making. Not thread-safe.
class HubConnection {
 public:
  explicit HubConnection(HubEnvironment environment);

  // `path` is what follows the endpoint in the URL.
  absl::StatusOr<HubResponse> Head(const std::string& path);
  // Asks for the bytes from `offset` on: all of them, or `limit`.
  absl::StatusOr<HubResponse> Get(const std::string& path,
                                  const DownloadSink& sink, int64_t offset = 0,
                                  std::optional<int64_t> limit = std::nullopt);

  // Sleeps after the `failures`-th failure in a row, for as long as the last
  // answer asked if it did. Returns false instead if it is time to give up.
  bool AwaitRetry(int failures) const;

  // What a status code means on any hub. Unavailable if it may pass.
  absl::Status Refusal(const HubResponse& response) const;

  const HubEnvironment& environment() const { return environment_; }
  // The endpoint without any password.
  const std::string& server() const { return server_; }

 private:
  struct Request;
  class Transfer;

  absl::StatusOr<HubResponse> Send(const Request& request);
  absl::StatusOr<HubResponse> Follow(const Request& request,
                                     const std::string& token);
  absl::Status Perform(const std::string& url, const Request& request,
                       const std::string& token, Transfer& transfer);

  HubEnvironment environment_;
  std::string server_;
  int64_t asked_wait_s_ = 0;    // By the last answer.
  std::shared_ptr<void> curl_;  // Made on first use; keeps connections open.
};

std::string UrlEscape(absl::string_view text, bool keep_slashes = false);

// Such as "https://example.org:443". Empty unless `url` is absolute.
std::string OriginOf(const std::string& url);

}  // namespace anyshard::hub

#endif  // ANYSHARD_COMMON_HUB_CONNECTION_H_
