// The signature of a thinking block. Nothing is signed, but clients send back
// only blocks that have one. Where the request has the thinking omitted, the
// signature carries it to the next turn.

#ifndef ANYSHARD_COORDINATOR_API_ANTHROPIC_SIGNATURE_H_
#define ANYSHARD_COORDINATOR_API_ANTHROPIC_SIGNATURE_H_

#include <string>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "coordinator/text/unicode.h"

namespace anyshard::api {

inline constexpr absl::string_view kSignaturePrefix = "anyshard.";

inline std::string SignatureWith(absl::string_view thinking) {
  return absl::StrCat(kSignaturePrefix, absl::Base64Escape(thinking));
}

// Empty if the signature is another server's.
inline std::string ThinkingIn(absl::string_view signature) {
  std::string thinking;
  const bool ours = absl::ConsumePrefix(&signature, kSignaturePrefix) &&
                    absl::Base64Unescape(signature, &thinking) &&
                    !text::FindInvalidUtf8(thinking);
  return ours ? thinking : "";
}

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_ANTHROPIC_SIGNATURE_H_
