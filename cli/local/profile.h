// What the process that the user has started does for --profile. Workers write
// the events.

#ifndef ANYSHARD_CLI_LOCAL_PROFILE_H_
#define ANYSHARD_CLI_LOCAL_PROFILE_H_

#include <string>

#include "absl/status/status.h"

namespace anyshard::cli {

// Makes an empty timeline, and sees to it that a signal which ends this process
// kills no worker in the middle of writing. Call it once, before there are any.
absl::Status BeginProfile(const std::string& path);

// Gives workers a few seconds to write their last steps.
void AwaitProfile(const std::string& path);

// Call it when they are dead, in case one was writing.
void MendProfile(const std::string& path);

}  // namespace anyshard::cli

#endif  // ANYSHARD_CLI_LOCAL_PROFILE_H_
