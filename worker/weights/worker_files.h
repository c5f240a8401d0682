#ifndef ANYSHARD_WORKER_WEIGHTS_WORKER_FILES_H_
#define ANYSHARD_WORKER_WEIGHTS_WORKER_FILES_H_

#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "anyshard/v1/cluster.pb.h"
#include "common/adapter/opened_adapter.h"
#include "common/net/model_source.h"
#include "worker/weights/files_link.h"

namespace anyshard::loader {

// Where a worker gets weights from. A file of the coordinator's manifest is
// read on this host if it is there. Otherwise just the bytes that are read of
// it are streamed. Nothing is written to disk, and the hub is never asked.
//
// Cheap to make, as for each epoch, and thread-safe. What it opens may outlive
// it. From these calls and from later reads, Unavailable means that another
// epoch may do better.
class WorkerFiles {
 public:
  // If `model_path` is not empty, no other folder of this host is looked in,
  // for adapters or a draft model either.
  WorkerFiles(FilesLink link, std::string model_path)
      : link_(std::move(link)), model_path_(std::move(model_path)) {}

  // Hashes this host's files, unless that has been done before, and fails,
  // naming the file, if one differs from the manifest. The weights obey
  // link.aborted wherever they come from, dummy ones too. With `fp8_cache`,
  // the spec gets the checkpoint's scales for one.
  absl::StatusOr<net::OpenedModel> OpenModel(const v1::ModelSource& source,
                                             bool fp8_cache = false) const;

  // For after a load: fails if a file on this host has changed meanwhile.
  // Every read checks that too, but a network file system may show another
  // host's writes only when a file is opened.
  absl::Status CheckUnchanged(const v1::ModelSource& source) const;

  // For AdapterLoader::Callbacks::open. The result borrows `model`.
  absl::StatusOr<adapter::OpenedAdapter> OpenAdapter(
      const v1::AdapterSource& source, const model::ModelSpec& model) const;

 private:
  enum class Part { kModel, kDraft };

  // Where this host would have it. Empty if nowhere.
  absl::StatusOr<std::string> FolderOf(const v1::ModelSource& source,
                                       Part part) const;
  absl::StatusOr<net::OpenedModel> Open(const v1::ModelSource& source,
                                        Part part, bool fp8_cache) const;

  FilesLink link_;
  std::string model_path_;
};

}  // namespace anyshard::loader

#endif  // ANYSHARD_WORKER_WEIGHTS_WORKER_FILES_H_
