#include "worker/weights/file_stream.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <iterator>
#include <map>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "worker/weights/file_call.h"

namespace anyshard::loader {
namespace {

constexpr int64_t kChunkBytes = FileStream::kChunkBytes;
static_assert(kChunkBytes <= checkpoint::kMaxFileRequestBytes);

// What one request asks for.
struct Batch {
  std::vector<checkpoint::Runs> runs;
  int64_t bytes = 0;

  bool HasRoomFor(const checkpoint::Runs& piece) const {
    return bytes + piece.total() <= kChunkBytes &&
           std::ssize(runs) < checkpoint::kMaxFileRequestRuns;
  }
  void Add(const checkpoint::Runs& piece) {
    runs.push_back(piece);
    bytes += piece.total();
  }
};

// The same bytes in the same order, in pieces that each fit a request.
std::vector<checkpoint::Runs> Cut(const checkpoint::Runs& runs) {
  const auto [offset, bytes, count, pitch] = runs.Joined();
  std::vector<checkpoint::Runs> pieces;
  const int64_t at_once = std::max<int64_t>(1, kChunkBytes / bytes);
  for (int64_t run = 0; run < count; run += at_once) {
    for (int64_t at = 0; at < bytes; at += kChunkBytes) {
      pieces.push_back({.offset = offset + run * pitch + at,
                        .bytes = std::min(kChunkBytes, bytes - at),
                        .count = std::min(at_once, count - run),
                        .pitch = pitch});
    }
  }
  return pieces;
}

}  // namespace

struct FileStream::File {
  // Announced runs, and where they will be in their chunk.
  struct Piece {
    checkpoint::Runs runs;
    std::shared_ptr<Chunk> chunk;
    int64_t at = 0;
  };

  v1::WeightsFile entry;
  std::string path;
  std::map<int64_t, Piece> pieces;  // By offset.
};

struct FileStream::Chunk {
  File* file = nullptr;
  Batch batch;
  int64_t unread = 0;
  std::shared_ptr<const FileCall> call;  // Null until it is sent for.
  uint64_t last_use = 0;                 // Zero if it has never been sent for.
  // In `chunks_`, until it is finished.
  std::optional<std::list<std::shared_ptr<Chunk>>::iterator> place;
};

struct FileStream::Copy {
  std::shared_ptr<Chunk> chunk;
  int64_t at = 0;
  int64_t bytes = 0;
};

class FileStream::RemoteFile final : public checkpoint::ReadableFile {
 public:
  RemoteFile(std::shared_ptr<FileStream> stream, File& file)
      : stream_(std::move(stream)), file_(file) {}

  const std::string& path() const override { return file_.path; }
  int64_t size() const override { return file_.entry.size(); }
  absl::Status Read(std::span<const checkpoint::Runs> runs,
                    void* out) const override {
    return stream_->Read(file_, runs, static_cast<char*>(out));
  }
  void WillRead(const checkpoint::Runs& runs) const override {
    stream_->Announce(file_, runs);
  }

 private:
  const std::shared_ptr<FileStream> stream_;
  File& file_;
};

std::unique_ptr<checkpoint::ReadableFile> FileStream::Open(
    const v1::WeightsFile& entry) {
  const std::lock_guard lock(mutex_);
  File& file = *files_.emplace_back(std::make_shared<File>());
  file.entry = entry;
  file.entry.set_size(std::max<int64_t>(entry.size(), 0));
  file.path = absl::StrCat("the coordinator's ", entry.name());
  return std::make_unique<RemoteFile>(shared_from_this(), file);
}

absl::Status FileStream::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void FileStream::Announce(File& file, const checkpoint::Runs& runs) {
  const std::lock_guard lock(mutex_);
  for (const checkpoint::Runs& piece : Cut(runs)) {
    if (file.pieces.contains(piece.offset)) continue;
    if (chunks_.empty() || chunks_.back()->file != &file ||
        chunks_.back()->last_use != 0 ||
        !chunks_.back()->batch.HasRoomFor(piece)) {
      Chunk& added = *chunks_.emplace_back(std::make_shared<Chunk>());
      added.file = &file;
      added.place = std::prev(chunks_.end());
    }
    const std::shared_ptr<Chunk>& chunk = chunks_.back();
    file.pieces[piece.offset] = {piece, chunk, chunk->batch.bytes};
    chunk->batch.Add(piece);
    chunk->unread += piece.total();
  }
}

absl::Status FileStream::Read(File& file,
                              std::span<const checkpoint::Runs> runs,
                              char* out) {
  std::unique_lock lock(mutex_);
  RETURN_IF_ERROR(failure_);
  std::vector<Copy> copies = Locate(file, runs);
  lock.unlock();
  const absl::Status status = copies.empty()
                                  ? ReadUnannounced(file, runs, out)
                                  : ReadAnnounced(std::move(copies), out);
  if (status.ok()) return status;
  lock.lock();
  failure_.Update(Annotate(status, absl::StrCat("cannot stream ", file.path)));
  return failure_;
}

std::vector<FileStream::Copy> FileStream::Locate(
    const File& file, std::span<const checkpoint::Runs> runs) {
  std::vector<Copy> copies;
  const auto add = [&](int64_t offset, int64_t end) {
    while (offset < end) {
      const auto after = file.pieces.upper_bound(offset);
      if (after == file.pieces.begin()) return false;
      const auto& [held, chunk, first] = std::prev(after)->second;
      const int64_t into = offset - held.offset;
      const int64_t run = held.count == 1 ? 0 : into / held.pitch;
      const int64_t within = into - run * held.pitch;
      if (run >= held.count || within >= held.bytes) return false;
      const int64_t at = first + run * held.bytes + within;
      const int64_t bytes = std::min(end - offset, held.bytes - within);
      if (copies.empty() || copies.back().chunk != chunk ||
          copies.back().at + copies.back().bytes != at)
        copies.push_back({chunk, at});
      copies.back().bytes += bytes;
      offset += bytes;
    }
    return true;
  };
  for (const checkpoint::Runs& some : runs) {
    const auto [offset, bytes, count, pitch] = some.Joined();
    for (int64_t run = 0; run < count; ++run) {
      if (!add(offset + run * pitch, offset + run * pitch + bytes)) return {};
    }
  }
  return copies;
}

absl::Status FileStream::ReadAnnounced(std::vector<Copy> copies, char* out) {
  for (Copy& copy : copies) {
    // Moved out, so that a long read does not keep every chunk that it passes.
    const std::shared_ptr<Chunk> chunk = std::move(copy.chunk);
    std::unique_lock lock(mutex_);
    const std::shared_ptr<const FileCall> call = Claim(*chunk, copy.bytes);
    lock.unlock();
    RETURN_IF_ERROR(call->Wait());
    std::memcpy(out, call->data() + copy.at, copy.bytes);
    out += copy.bytes;
  }
  return absl::OkStatus();
}

std::shared_ptr<const FileCall> FileStream::Claim(Chunk& chunk, int64_t bytes) {
  // Another thread has read the same bytes, and so finished it.
  if (!chunk.place) return chunk.call;
  if (chunk.call == nullptr) {
    if (sent_ >= kMaxChunks) GiveUpStalest();
    Send(chunk);
  }
  chunk.last_use = ++uses_;
  auto next = std::next(*chunk.place);
  for (int i = 0;
       i < kChunksAhead && next != chunks_.end() && sent_ < kManyChunks;
       ++i, ++next) {
    if ((*next)->last_use == 0) Send(**next);
  }
  chunk.unread -= bytes;
  if (chunk.unread <= 0) {
    for (const checkpoint::Runs& piece : chunk.batch.runs)
      chunk.file->pieces.erase(piece.offset);
    chunks_.erase(*chunk.place);
    chunk.place.reset();
    --sent_;
  }
  return chunk.call;
}

void FileStream::Send(Chunk& chunk) {
  chunk.call =
      std::make_shared<FileCall>(link_, chunk.file->entry, chunk.batch.runs);
  chunk.last_use = ++uses_;
  ++sent_;
}

void FileStream::GiveUpStalest() {
  Chunk* stalest = nullptr;
  for (const std::shared_ptr<Chunk>& chunk : chunks_) {
    if (chunk->call != nullptr &&
        (stalest == nullptr || chunk->last_use < stalest->last_use))
      stalest = chunk.get();
  }
  stalest->call.reset();
  --sent_;
}

absl::Status FileStream::ReadUnannounced(File& file,
                                         std::span<const checkpoint::Runs> runs,
                                         char* out) {
  std::vector<Batch> batches;
  for (const checkpoint::Runs& some : runs) {
    for (const checkpoint::Runs& piece : Cut(some)) {
      if (batches.empty() || !batches.back().HasRoomFor(piece))
        batches.emplace_back();
      batches.back().Add(piece);
    }
  }
  std::deque<FileCall> calls;
  auto unsent = batches.begin();
  for (const Batch& batch : batches) {
    for (; unsent != batches.end() && std::ssize(calls) < kChunksAhead;
         ++unsent)
      calls.emplace_back(link_, file.entry, unsent->runs);
    RETURN_IF_ERROR(calls.front().Wait());
    std::memcpy(out, calls.front().data(), batch.bytes);
    out += batch.bytes;
    calls.pop_front();
  }
  return absl::OkStatus();
}

}  // namespace anyshard::loader
