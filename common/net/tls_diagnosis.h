#ifndef ANYSHARD_COMMON_NET_TLS_DIAGNOSIS_H_
#define ANYSHARD_COMMON_NET_TLS_DIAGNOSIS_H_

#include <string>

#include "absl/status/status.h"
#include "common/net/tls_files.h"

namespace anyshard::net {

// gRPC reports every failed handshake alike. If `failure`, of a call to the
// coordinator at `address`, may be one, this shakes hands itself, which can
// take a few seconds. It returns FailedPrecondition with cause and cure if TLS
// is on one side only or the certificate is unacceptable, and otherwise
// `failure`.
absl::Status DiagnoseTls(const absl::Status& failure,
                         const std::string& address, const TlsFiles& files);

}  // namespace anyshard::net

#endif  // ANYSHARD_COMMON_NET_TLS_DIAGNOSIS_H_
