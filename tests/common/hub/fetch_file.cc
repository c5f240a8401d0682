// fetch_file MODEL NAME [URL]
//
// Prints the origins that may have the token on one line, and then the file.
// With URL, that counts as one of them, as no mock can have the real ones.

#include <iostream>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/hub/client.h"

namespace anyshard::hub {
namespace {

absl::Status FetchFile(const std::vector<std::string>& args) {
  ASSIGN_OR_RETURN(HubEnvironment environment, HubEnvironment::Read());
  std::cout << absl::StrJoin(environment.own_origins, " ") << "\n";
  if (args.size() > 3) environment.own_origins.push_back(OriginOf(args[3]));
  const auto client = MakeHuggingFaceClient(environment, args.at(1));
  ASSIGN_OR_RETURN(const HubClient::Lookup found,
                   client->Find("main", args.at(2)));
  if (!found.file) return absl::NotFoundError("there is no such file");
  return client->Download(*found.file, 0, [](int64_t, absl::string_view bytes) {
    std::cout << bytes;
    return absl::OkStatus();
  });
}

}  // namespace
}  // namespace anyshard::hub

int main(int argc, char** argv) {
  const absl::Status status = anyshard::hub::FetchFile({argv, argv + argc});
  std::cerr << status.message();
  return status.ok() ? 0 : 1;
}
