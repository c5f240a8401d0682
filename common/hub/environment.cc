#include "common/hub/environment.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <initializer_list>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/file.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "common/base/units.h"
#include "common/hub/connection.h"

namespace anyshard::hub {
namespace {

// The first of the variables `names` that is not empty.
std::string Variable(std::initializer_list<const char*> names,
                     std::string fallback = "") {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

std::string ExpandHome(const std::string& path) {
  if (!absl::StartsWith(path, "~")) return path;
  const size_t end = std::min(path.find('/'), path.size());
  const std::string name = path.substr(1, end - 1);
  std::string home = name.empty() ? Variable({"HOME"}) : "";
  if (home.empty()) {
    const passwd* user =
        name.empty() ? getpwuid(getuid()) : getpwnam(name.c_str());
    if (user == nullptr) return path;
    home = user->pw_dir;
  }
  return home + path.substr(end);
}

// As in Python, $NAME or ${NAME} stays if there is no such variable.
std::string ExpandVariables(std::string path) {
  const auto is_word = [](char c) {
    return absl::ascii_isalnum(c) || c == '_';
  };
  for (size_t at = path.find('$'); at != std::string::npos;
       at = path.find('$', at)) {
    const bool braces = path[at + 1] == '{';
    const size_t begin = at + (braces ? 2 : 1);
    size_t end = begin;
    while (is_word(path[end])) ++end;
    const char* value = std::getenv(path.substr(begin, end - begin).c_str());
    if (value == nullptr || (braces && path[end] != '}')) {
      ++at;
      continue;
    }
    path.replace(at, end + (braces ? 1 : 0) - at, value);
    at += std::strlen(value);
  }
  return path;
}

// A container's or a service's environment passes through no shell, so "~" and
// "$" arrive as they were written.
std::string Expand(const std::string& path) {
  return ExpandVariables(ExpandHome(path));
}

bool IsTrue(const std::string& value) {
  const std::string lower = absl::AsciiStrToLower(value);
  return lower == "1" || lower == "on" || lower == "yes" || lower == "true";
}

absl::StatusOr<int64_t> Timeout(const char* name) {
  constexpr int64_t kDefaultSeconds = 10;
  // People write huge numbers to mean "never", and libcurl refuses those.
  constexpr double kMaxSeconds = 8 * 3600;
  const std::string text = Variable({name}, "0");
  double seconds = 0;
  if (!absl::SimpleAtod(text, &seconds) || !(seconds >= 0)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s is \"%s\": set it to a number of seconds", name, text));
  }
  return seconds == 0
             ? kDefaultSeconds
             : static_cast<int64_t>(std::ceil(std::min(seconds, kMaxSeconds)));
}

// `origin` names where it came from.
absl::StatusOr<std::string> CleanToken(std::string token,
                                       absl::string_view origin) {
  ASSIGN_OR_RETURN(token, DecodeText(std::move(token), origin));
  absl::StripAsciiWhitespace(&token);
  if (std::all_of(token.begin(), token.end(), absl::ascii_isgraph))
    return token;
  return absl::InvalidArgumentError(
      absl::StrFormat("the token in %s holds a space or a "
                      "character that no token has: copy it again",
                      origin));
}

absl::Status ReadHuggingFace(const std::string& home, HubEnvironment& result) {
  constexpr char kDefaultEndpoint[] = "https://huggingface.co";
  result.endpoint = Variable({"HF_ENDPOINT"}, kDefaultEndpoint);
  for (const char* url :
       {kDefaultEndpoint, "https://hf.co", "https://hub-ci.huggingface.co"})
    result.own_origins.push_back(OriginOf(url));
  result.cache = Expand(
      Variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home + "/hub"));
  if (IsTrue(Variable({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})))
    return absl::OkStatus();
  const std::string file = Expand(Variable({"HF_TOKEN_PATH"}, home + "/token"));
  ASSIGN_OR_RETURN(result.token,
                   CleanToken(Variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"},
                                       ReadFile(file, 64 * kKiB).value_or("")),
                              "HF_TOKEN or " + file));
  return absl::OkStatus();
}

absl::Status ReadModelScope(const std::string& home, HubEnvironment& result) {
  result.hub = Hub::kModelScope;
  result.variables = {.endpoint = "MODELSCOPE_ENDPOINT",
                      .token = "MODELSCOPE_API_TOKEN",
                      .cache = "MODELSCOPE_CACHE"};
  result.endpoint = Variable({result.variables.endpoint, "MODELSCOPE_DOMAIN"},
                             "modelscope.cn");
  if (!absl::StrContains(result.endpoint, "://"))
    result.endpoint.insert(0, "https://");
  // Apart from the other hub's models, which may have the same names. Images
  // and services can write only to HF_HOME.
  const std::string cache = Variable({result.variables.cache});
  result.cache =
      Expand(cache.empty() ? home + "/modelscope" : cache + "/anyshard");
  ASSIGN_OR_RETURN(result.token, CleanToken(Variable({result.variables.token}),
                                            result.variables.token));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<HubEnvironment> HubEnvironment::Read() {
  HubEnvironment result;
  const std::string home = Variable(
      {"HF_HOME"}, Variable({"XDG_CACHE_HOME"}, "~/.cache") + "/huggingface");
  const bool modelscope = IsTrue(Variable({"VLLM_USE_MODELSCOPE"})) ||
                          IsTrue(Variable({"SGLANG_USE_MODELSCOPE"}));
  RETURN_IF_ERROR(modelscope ? ReadModelScope(home, result)
                             : ReadHuggingFace(home, result));

  while (absl::EndsWith(result.endpoint, "/")) result.endpoint.pop_back();
  if (!absl::StartsWithIgnoreCase(result.endpoint, "https://") &&
      !absl::StartsWithIgnoreCase(result.endpoint, "http://")) {
    return absl::InvalidArgumentError(absl::StrCat(
        result.variables.endpoint, " must begin with https:// or http://"));
  }
  result.own_origins.push_back(OriginOf(result.endpoint));

  std::error_code error;
  result.cache = std::filesystem::absolute(result.cache, error);
  if (error)
    return absl::ErrnoToStatus(error.value(), "cannot find the model cache");

  result.offline = IsTrue(Variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}));
  result.hide_progress = IsTrue(Variable({"HF_HUB_DISABLE_PROGRESS_BARS"}));
  ASSIGN_OR_RETURN(result.metadata_timeout_s, Timeout("HF_HUB_ETAG_TIMEOUT"));
  ASSIGN_OR_RETURN(result.download_timeout_s,
                   Timeout("HF_HUB_DOWNLOAD_TIMEOUT"));
  result.ca_file =
      Variable({"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"});
  result.ca_folder = Variable({"SSL_CERT_DIR"});
  if (std::filesystem::is_directory(result.ca_file, error)) {
    result.ca_folder = result.ca_file;
    result.ca_file.clear();
  }
  return result;
}

}  // namespace anyshard::hub
