// vLLM's --speculative-config, and SGLang's flags for the same.

#ifndef ANYSHARD_CLI_FLAGS_SPECULATION_FLAGS_H_
#define ANYSHARD_CLI_FLAGS_SPECULATION_FLAGS_H_

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "cli/options.h"

namespace anyshard::cli {

struct SpeculationFlags {
  std::optional<std::string> config;
  // SGLang's.
  std::optional<std::string> algorithm;
  std::string draft_model;
  std::string draft_revision;
  int steps = 0;
  int draft_tokens = 0;  // With the token that is not a guess.
};

absl::Status ResolveSpeculation(const SpeculationFlags& flags,
                                Options& options);

}  // namespace anyshard::cli

#endif  // ANYSHARD_CLI_FLAGS_SPECULATION_FLAGS_H_
