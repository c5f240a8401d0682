#ifndef ANYSHARD_WORKER_WEIGHTS_FILE_STREAM_H_
#define ANYSHARD_WORKER_WEIGHTS_FILE_STREAM_H_

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "anyshard/v1/cluster.pb.h"
#include "common/base/units.h"
#include "common/checkpoint/readable_file.h"
#include "worker/weights/files_link.h"

namespace anyshard::loader {

class FileCall;

// Reads the coordinator's files for one load. Thread-safe.
//
// Back ends read a matrix in strips that are far too small to be worth a round
// trip each. So what is announced with WillRead is packed into chunks, a
// request each, and a read of one chunk also sends for the next few. A chunk is
// dropped once all of it has been read. Other reads are sent as they come.
// Either way, no byte is asked for that was neither read nor announced.
class FileStream : public std::enable_shared_from_this<FileStream> {
 public:
  static constexpr int64_t kChunkBytes = 512 * kKiB;
  static constexpr int kChunksAhead = 16;  // Of each read.
  // With so many chunks at hand or on their way, none is fetched ahead.
  static constexpr int kManyChunks = 64;
  // With so many, one that is not finished is given up for each new one.
  static constexpr int kMaxChunks = 256;

  explicit FileStream(FilesLink link) : link_(std::move(link)) {}

  // Makes no request. The file keeps the stream alive.
  std::unique_ptr<checkpoint::ReadableFile> Open(const v1::WeightsFile& entry);

  // Of the first read that failed. All later ones fail with it.
  absl::Status failure() const;

 private:
  class RemoteFile;
  struct File;
  struct Chunk;
  struct Copy;

  void Announce(File& file, const checkpoint::Runs& runs);
  absl::Status Read(File& file, std::span<const checkpoint::Runs> runs,
                    char* out);
  absl::Status ReadAnnounced(std::vector<Copy> copies, char* out);
  absl::Status ReadUnannounced(File& file,
                               std::span<const checkpoint::Runs> runs,
                               char* out);

  // These need `mutex_`.
  // Empty unless all of `runs` has been announced.
  static std::vector<Copy> Locate(const File& file,
                                  std::span<const checkpoint::Runs> runs);
  std::shared_ptr<const FileCall> Claim(Chunk& chunk, int64_t bytes);
  void Send(Chunk& chunk);
  void GiveUpStalest();

  const FilesLink link_;
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<File>> files_;
  std::list<std::shared_ptr<Chunk>> chunks_;  // Unfinished, as announced.
  int sent_ = 0;                              // Of those.
  uint64_t uses_ = 0;
  absl::Status failure_;
};

}  // namespace anyshard::loader

#endif  // ANYSHARD_WORKER_WEIGHTS_FILE_STREAM_H_
