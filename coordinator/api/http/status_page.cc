#include "coordinator/api/http/status_page.h"

#include <string>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "boost/algorithm/hex.hpp"

namespace anyshard::api {
namespace {

// Defines kPage, kScriptSha256 and kStyleSha256.
#include "status_page.inc"

std::string HashSource(absl::string_view hex) {
  std::string digest;
  boost::algorithm::unhex(hex, std::back_inserter(digest));
  return absl::StrCat("'sha256-", absl::Base64Escape(digest), "'");
}

}  // namespace

HttpResponse StatusPage() {
  // Under Trusted Types with no policy, a browser refuses to parse any string
  // as markup.
  const std::string policy =
      absl::StrCat("default-src 'none'; script-src ", HashSource(kScriptSha256),
                   "; style-src ", HashSource(kStyleSha256),
                   "; connect-src 'self'; img-src data:; base-uri 'none'; "
                   "form-action 'none'; frame-ancestors 'none'; "
                   "require-trusted-types-for 'script'; trusted-types 'none'");
  return {.content_type = "text/html; charset=utf-8",
          .headers = {{"Content-Security-Policy", policy},
                      {"X-Content-Type-Options", "nosniff"},
                      {"Referrer-Policy", "no-referrer"},
                      {"Cache-Control", "no-cache"}},
          .body = std::string(kPage)};
}

}  // namespace anyshard::api
