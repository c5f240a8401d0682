#include "coordinator/api/http/message.h"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <random>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/base/random.h"

namespace anyshard::api {
namespace {

constexpr size_t kMaxRequestIdBytes = 128;

uint64_t Entropy() {
  std::random_device device;
  return uint64_t{device()} << 32 | device();
}

}  // namespace

absl::string_view HttpRequest::Header(absl::string_view name) const {
  for (const auto& [key, value] : headers) {
    if (absl::EqualsIgnoreCase(key, name)) return value;
  }
  return {};
}

std::string PathOfTarget(absl::string_view target) {
  target = target.substr(0, target.find('?'));
  if (absl::ConsumePrefix(&target, "http://"))
    target.remove_prefix(std::min(target.find('/'), target.size()));
  std::string path;
  for (size_t i = 0; i < target.size(); ++i) {
    auto byte = static_cast<uint8_t>(target[i]);
    if (byte == '%' && i + 2 < target.size() &&
        absl::ascii_isxdigit(target[i + 1]) &&
        absl::ascii_isxdigit(target[i + 2])) {
      std::from_chars(target.data() + i + 1, target.data() + i + 3, byte, 16);
      i += 2;
    }
    path.push_back(static_cast<char>(byte));
  }
  return path;
}

std::string ChooseRequestId(absl::string_view offered) {
  const bool usable =
      !offered.empty() && offered.size() <= kMaxRequestIdBytes &&
      std::all_of(offered.begin(), offered.end(), absl::ascii_isprint);
  return usable ? std::string(offered) : UniqueId();
}

std::string UniqueId() {
  static const uint64_t process = Entropy();
  static std::atomic<uint64_t> count = Entropy();
  const uint64_t serial = Mix64(count++);
  return absl::StrFormat("%016x%016x", serial, Mix64(serial ^ process));
}

std::string SecretId() {
  return absl::StrFormat("%016x%016x", Entropy(), Entropy());
}

bool IsPreflight(const HttpRequest& request) {
  return request.method == "OPTIONS" && !request.Header("Origin").empty() &&
         !request.Header("Access-Control-Request-Method").empty();
}

bool IsAllowedOrigin(absl::string_view origin,
                     std::span<const std::string> allowed_origins) {
  return std::ranges::any_of(allowed_origins, [&](absl::string_view allowed) {
    return allowed == "*" ||
           absl::EqualsIgnoreCase(absl::StripSuffix(allowed, "/"), origin);
  });
}

HttpHeaders CorsHeaders(const HttpRequest& request,
                        std::span<const std::string> allowed_origins) {
  if (allowed_origins.empty()) return {};
  HttpHeaders headers = {{"Vary", "Origin"}};
  const absl::string_view origin = request.Header("Origin");
  if (origin.empty() || !IsAllowedOrigin(origin, allowed_origins))
    return headers;
  headers.emplace_back("Access-Control-Allow-Origin", origin);
  if (IsPreflight(request)) {
    headers.emplace_back("Access-Control-Allow-Methods", "GET, POST, DELETE");
    // By name, since "*" does not cover Authorization.
    headers.emplace_back("Access-Control-Allow-Headers",
                         request.Header("Access-Control-Request-Headers"));
    headers.emplace_back("Access-Control-Max-Age", "600");
  } else {
    headers.emplace_back("Access-Control-Expose-Headers",
                         "X-Request-Id, Retry-After");
  }
  return headers;
}

}  // namespace anyshard::api
