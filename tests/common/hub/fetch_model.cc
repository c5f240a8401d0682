// fetch_model MODEL REVISION config|resolve|weights
//
// Takes ModelFiles as far as the last argument says, and prints the folder, the
// commit and whether the weights are there, a line each.

#include <iostream>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "common/hub/model_files.h"

namespace anyshard::hub {
namespace {

absl::Status FetchModel(const std::vector<std::string>& args) {
  const ModelFilesOptions options = {.revision = args.at(2),
                                     .config_only = args.at(3) == "config"};
  ASSIGN_OR_RETURN(ModelFiles files, ModelFiles::Resolve(args[1], options));
  if (args[3] == "weights") RETURN_IF_ERROR(files.FetchWeights());
  std::cout << files.folder() << "\n"
            << files.commit() << "\n"
            << files.has_weights() << "\n";
  return absl::OkStatus();
}

}  // namespace
}  // namespace anyshard::hub

int main(int argc, char** argv) {
  const absl::Status status = anyshard::hub::FetchModel({argv, argv + argc});
  std::cerr << status.message();
  return status.ok() ? 0 : 1;
}
