// The flags for secrets and TLS.

#ifndef ANYSHARD_CLI_FLAGS_SECURITY_FLAGS_H_
#define ANYSHARD_CLI_FLAGS_SECURITY_FLAGS_H_

#include "CLI/App.hpp"
#include "cli/options.h"

namespace anyshard::cli {

void AddServerSecurity(CLI::App& app, Options& options);
void AddWorkerSecurity(CLI::App& app, Options& options);
void AddUserSecurity(CLI::App& app, Options& options);
void AddOperatorSecurity(CLI::App& app, Options& options);

// Call after parsing. Throws CLI::ValidationError, as the parser does.
void ResolveSecurity(Options& options);

}  // namespace anyshard::cli

#endif  // ANYSHARD_CLI_FLAGS_SECURITY_FLAGS_H_
