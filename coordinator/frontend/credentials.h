// Who may do what. The time that a check takes tells nothing of the secrets.

#ifndef ANYSHARD_COORDINATOR_FRONTEND_CREDENTIALS_H_
#define ANYSHARD_COORDINATOR_FRONTEND_CREDENTIALS_H_

#include <array>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace anyshard::frontend {

// Whether the header is "Bearer" and `secret`, which is not empty.
bool Presents(absl::string_view authorization_header,
              const std::string& secret);

// Tells clients apart by their key. Tenants share no cached prefixes.
enum class Tenant : int { kAnonymous = 0 };

// Each is empty if the server has none.
struct Secrets {
  std::vector<std::string> api_keys;
  std::string admin_key;
  std::string cluster_token;
};

// Once a server has any secret, no role is open to a caller who has none: see
// docs/security.md. `header` is the caller's Authorization. A refusal is
// Unauthenticated, and tells the cure. Immutable, and so thread-safe.
class AccessPolicy {
 public:
  AccessPolicy(const Secrets& secrets, bool allow_unauthenticated_clients);

  bool has_secrets() const { return !digests_.empty(); }
  bool admits_any_client() const { return admits_any_client_; }

  // Takes an API key or, if the server has none, another of its secrets.
  absl::StatusOr<Tenant> AdmitClient(absl::string_view header) const;
  // To the cluster's state, which clients and operators may both see.
  absl::Status AdmitObserver(absl::string_view header) const;
  // Takes the admin key. If the server has none, it takes any of its secrets,
  // but only from this machine.
  absl::Status AdmitOperator(bool on_this_machine,
                             absl::string_view header) const;

 private:
  // The highest number of a secret from `first` to `last` that the header
  // presents, counting from 1, or else 0.
  int Match(absl::string_view header, int first, int last) const;
  int MatchAny(absl::string_view header) const;
  bool IsAdminKey(absl::string_view header) const;

  // Of the API keys, the admin key and the cluster token, in that order.
  std::vector<std::array<unsigned char, 32>> digests_;
  int api_keys_;
  bool has_admin_key_;
  bool admits_any_client_;
};

}  // namespace anyshard::frontend

#endif  // ANYSHARD_COORDINATOR_FRONTEND_CREDENTIALS_H_
