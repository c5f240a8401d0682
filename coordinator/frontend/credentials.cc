#include "coordinator/frontend/credentials.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace anyshard::frontend {
namespace {

constexpr absl::string_view kScheme = "Bearer ";

// Digests are compared in place of secrets, whose lengths then do not show.
std::array<unsigned char, SHA256_DIGEST_LENGTH> Digest(absl::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest;
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(),
         digest.data());
  return digest;
}

// Empty, as no secret is, unless the header has the right scheme.
absl::string_view BearerToken(absl::string_view header) {
  if (!absl::StartsWithIgnoreCase(header, kScheme)) return "";
  return absl::StripAsciiWhitespace(header.substr(kScheme.size()));
}

}  // namespace

bool Presents(absl::string_view authorization_header,
              const std::string& secret) {
  return !secret.empty() &&
         CRYPTO_memcmp(Digest(BearerToken(authorization_header)).data(),
                       Digest(secret).data(), SHA256_DIGEST_LENGTH) == 0;
}

AccessPolicy::AccessPolicy(const Secrets& secrets,
                           bool allow_unauthenticated_clients)
    : api_keys_(static_cast<int>(secrets.api_keys.size())),
      has_admin_key_(!secrets.admin_key.empty()) {
  for (const std::string& key : secrets.api_keys)
    digests_.push_back(Digest(key));
  for (const std::string* other :
       {&secrets.admin_key, &secrets.cluster_token}) {
    if (!other->empty()) digests_.push_back(Digest(*other));
  }
  admits_any_client_ =
      !has_secrets() || (allow_unauthenticated_clients && api_keys_ == 0);
}

int AccessPolicy::Match(absl::string_view header, int first, int last) const {
  const auto given = Digest(BearerToken(header));
  int match = 0;
  for (int number = first; number <= last; ++number) {
    const bool same = CRYPTO_memcmp(given.data(), digests_[number - 1].data(),
                                    given.size()) == 0;
    match = same ? number : match;
  }
  return match;
}

int AccessPolicy::MatchAny(absl::string_view header) const {
  return Match(header, 1, static_cast<int>(digests_.size()));
}

bool AccessPolicy::IsAdminKey(absl::string_view header) const {
  return has_admin_key_ && Match(header, api_keys_ + 1, api_keys_ + 1) > 0;
}

absl::StatusOr<Tenant> AccessPolicy::AdmitClient(
    absl::string_view header) const {
  if (admits_any_client_) return Tenant::kAnonymous;
  const int key =
      api_keys_ > 0 ? Match(header, 1, api_keys_) : MatchAny(header);
  if (key > 0) return Tenant{key};
  if (api_keys_ == 0) {
    return absl::UnauthenticatedError(
        "this server has secrets but no API key, so it takes only its admin "
        "key or cluster token: start it with ANYSHARD_API_KEY, or with "
        "--allow-unauthenticated-clients");
  }
  return absl::UnauthenticatedError(
      absl::StartsWithIgnoreCase(header, kScheme)
          ? "the API key is wrong"
          : "this server needs an API key: send the header \"Authorization: "
            "Bearer KEY\"");
}

absl::Status AccessPolicy::AdmitObserver(absl::string_view header) const {
  return IsAdminKey(header) ? absl::OkStatus() : AdmitClient(header).status();
}

absl::Status AccessPolicy::AdmitOperator(bool on_this_machine,
                                         absl::string_view header) const {
  constexpr absl::string_view kOrHeader =
      ", or send the header \"Authorization: Bearer KEY\"";
  if (has_admin_key_) {
    if (IsAdminKey(header)) return absl::OkStatus();
    return absl::UnauthenticatedError(
        absl::StrCat(header.empty() ? "this needs the admin key"
                                    : "that is not the admin key",
                     ": set ANYSHARD_ADMIN_KEY as for the server", kOrHeader));
  }
  if (!on_this_machine) {
    return absl::UnauthenticatedError(
        "from another machine, a proxy or a web page this needs an admin key, "
        "and the server has none: start it with ANYSHARD_ADMIN_KEY");
  }
  if (!has_secrets() || MatchAny(header) > 0) return absl::OkStatus();
  return absl::UnauthenticatedError(absl::StrCat(
      "the server has no admin key, so this needs one of its API keys or its "
      "cluster token: set ANYSHARD_ADMIN_KEY to that",
      kOrHeader));
}

}  // namespace anyshard::frontend
