// Both ends of file streaming, with a real server on loopback between them.

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <filesystem>
#include <fstream>
#include <future>
#include <limits>
#include <map>
#include <numeric>
#include <random>
#include <thread>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "anyshard/v1/files.grpc.pb.h"
#include "common/adapter/adapter.h"
#include "common/checkpoint/weight_files.h"
#include "common/net/manifest.h"
#include "coordinator/api/grpc/files_service.h"
#include "grpcpp/grpcpp.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"
#include "worker/weights/file_call.h"
#include "worker/weights/file_stream.h"
#include "worker/weights/worker_files.h"

namespace anyshard::loader {
namespace {

namespace fs = std::filesystem;
using Code = absl::StatusCode;
using ::testing::AllOf;
using ::testing::Not;

constexpr char kConfig[] = R"({
    "model_type": "llama", "num_hidden_layers": 1, "hidden_size": 256,
    "num_attention_heads": 4, "num_key_value_heads": 4,
    "intermediate_size": 8, "vocab_size": 8192, "tie_word_embeddings": true,
    "max_position_embeddings": 512})";
constexpr char kLarge[] = "large.safetensors";
constexpr char kSmall[] = "small.safetensors";
constexpr char kEmbedding[] = "model.embed_tokens.weight";
constexpr int64_t kRows = 8192;
constexpr int64_t kColumns = 256;

// BF16 tensors of finite values.
std::string Safetensors(
    const std::map<std::string, std::vector<int64_t>>& shapes, int seed) {
  std::vector<std::string> entries;
  int64_t bytes = 0;
  for (const auto& [name, shape] : shapes) {
    const int64_t begin = bytes;
    bytes += std::accumulate(shape.begin(), shape.end(), int64_t{2},
                             std::multiplies<>());
    entries.push_back(absl::StrFormat(
        R"("%s":{"dtype":"BF16","shape":[%s],"data_offsets":[%d,%d]})", name,
        absl::StrJoin(shape, ","), begin, bytes));
  }
  std::string data(bytes, '\0');
  std::minstd_rand random(seed);
  for (char& byte : data) byte = static_cast<char>(random() % 64);
  const std::string header = "{" + absl::StrJoin(entries, ",") + "}";
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header + data;
}

std::string LargeFile(int seed) {
  return Safetensors({{kEmbedding, {kRows, kColumns}}}, seed);
}

std::string SmallFile(int seed) {
  const std::string layer = "model.layers.0.";
  return Safetensors({{"model.norm.weight", {256}},
                      {layer + "input_layernorm.weight", {256}},
                      {layer + "post_attention_layernorm.weight", {256}},
                      {layer + "self_attn.q_proj.weight", {256, 256}},
                      {layer + "self_attn.k_proj.weight", {256, 256}},
                      {layer + "self_attn.v_proj.weight", {256, 256}},
                      {layer + "self_attn.o_proj.weight", {256, 256}},
                      {layer + "mlp.gate_proj.weight", {8, 256}},
                      {layer + "mlp.up_proj.weight", {8, 256}},
                      {layer + "mlp.down_proj.weight", {256, 8}}},
                     seed);
}

// In place, and the time of modification is set back.
void FlipBits(const std::string& path, int64_t offset, int bits = 1) {
  const fs::file_time_type before = fs::last_write_time(path);
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = file.seekg(offset).get();
  file.seekp(offset).put(static_cast<char>(byte ^ bits)).flush();
  fs::last_write_time(path, before);
}

absl::StatusOr<std::vector<float>> Box(const checkpoint::TensorSource& source,
                                       Range rows, Range columns) {
  std::vector<float> box(rows.size() * columns.size());
  RETURN_IF_ERROR(
      source.Read(kEmbedding, rows, columns, DType::kF32, box.data()));
  return box;
}

// Never answers, or answers wrongly.
class FaultyFiles final : public v1::Files::Service {
 public:
  explicit FaultyFiles(bool silent) : silent_(silent) {}

  grpc::Status Read(grpc::ServerContext* context,
                    const v1::FileRequest* request,
                    v1::FileBytes* reply) override {
    asked = true;
    while (silent_ && !context->IsCancelled())
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    reply->mutable_data()->resize(request->runs(0).bytes());
    return grpc::Status::OK;
  }

  std::atomic<bool> asked = false;

 private:
  const bool silent_;
};

class FilesTest : public testing::Test {
 protected:
  void SetUp() override {
    folder_.Write(kLarge, LargeFile(1));
    folder_.Write(kSmall, SmallFile(1));
    source_.set_config_json(kConfig);
    for (const char* name : {kLarge, kSmall}) {
      ASSERT_OK_AND_ASSIGN(const auto file, checkpoint::HashedFile::Open(
                                                folder_.path() + "/" + name));
      *source_.add_files() = net::ManifestEntry(name, file->identity());
    }
    ASSERT_OK_AND_ASSIGN(local_, net::OpenModel(source_, folder_.path()));
    source_.set_location(own_.path());
    model_ = std::make_shared<weights::ModelWeights>(
        weights::ModelWeights{.folder = folder_.path(), .source = source_});
    shared_.Add(model_);
    Serve(api::MakeFilesService(
        shared_, [this](const grpc::ServerContextBase& call) {
          ++requests_;
          return call.client_metadata().count("key") > 0
                     ? absl::OkStatus()
                     : absl::UnauthenticatedError("no key");
        }));
  }

  void Serve(std::unique_ptr<grpc::Service> service) {
    server_.reset();
    service_ = std::move(service);
    int port = 0;
    server_ = grpc::ServerBuilder()
                  .AddListeningPort("127.0.0.1:0",
                                    grpc::InsecureServerCredentials(), &port)
                  .RegisterService(service_.get())
                  .BuildAndStart();
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    link_.channel = grpc::CreateCustomChannel(
        absl::StrFormat("127.0.0.1:%d", port),
        grpc::InsecureChannelCredentials(), arguments);
  }

  // Counts from zero afterwards.
  absl::StatusOr<net::OpenedModel> Open(const std::string& model_path = "") {
    absl::StatusOr<net::OpenedModel> model =
        WorkerFiles(link_, model_path).OpenModel(source_);
    header_bytes_ = streamed_.exchange(0);
    requests_ = 0;
    return model;
  }

  absl::Status Ask(const v1::WeightsFile& file,
                   std::vector<checkpoint::Runs> runs) {
    return FileCall(link_, file, runs).Wait();
  }

  void ExpectSame(const checkpoint::TensorSource& source, Range rows,
                  Range columns) const {
    ASSERT_OK_AND_ASSIGN(const auto box, Box(source, rows, columns));
    EXPECT_TRUE(box == Box(*local_.weights, rows, columns).value())
        << rows.begin << " " << columns.begin;
  }

  const v1::WeightsFile& large() const { return source_.files(0); }

  TempDir folder_;  // The coordinator's.
  TempDir own_;     // Where the worker looks.
  v1::ModelSource source_;
  net::OpenedModel local_;
  weights::ModelRef model_;
  weights::SharedFiles shared_;
  std::atomic<int> requests_ = 0;
  std::unique_ptr<grpc::Service> service_;
  std::unique_ptr<grpc::Server> server_;
  std::atomic<bool> aborted_ = false;
  std::atomic<int64_t> streamed_ = 0;
  int64_t header_bytes_ = 0;
  FilesLink link_ = {
      .add_credentials =
          [](grpc::ClientContext& call) { call.AddMetadata("key", "1"); },
      .aborted = aborted_,
      .bytes_streamed = streamed_};
};

TEST_F(FilesTest, StreamsHeadersAndJustTheBytesOfEachBox) {
  ASSERT_OK_AND_ASSIGN(const net::OpenedModel model, Open());
  EXPECT_LT(header_bytes_, 4096);
  for (const Range rows : {Range{0, kRows}, Range{77, 78}, Range{5, 4000}}) {
    for (const Range columns :
         {Range{0, kColumns}, Range{255, 256}, Range{9, 200}}) {
      ExpectSame(*model.weights, rows, columns);
      EXPECT_EQ(streamed_.exchange(0), rows.size() * columns.size() * 2);
    }
  }
}

TEST_F(FilesTest, AnnouncedStripsShareRequests) {
  ASSERT_OK_AND_ASSIGN(const net::OpenedModel model, Open());
  for (const Range columns : {Range{0, kColumns}, Range{9, 200}}) {
    model.weights->WillRead(kEmbedding, {192, kRows}, columns);
    std::vector<std::thread> threads;
    for (int64_t first = 192; first < kRows; first += 2000) {
      threads.emplace_back([&, first] {
        for (int64_t row = first; row < first + 2000; row += 50)
          ExpectSame(*model.weights, {row, row + 50}, columns);
      });
    }
    for (std::thread& thread : threads) thread.join();
    const int64_t bytes = 8000 * columns.size() * 2;
    EXPECT_EQ(streamed_.exchange(0), bytes);
    EXPECT_EQ(requests_.exchange(0), CeilDiv(bytes, FileStream::kChunkBytes));
  }
}

TEST_F(FilesTest, ScatteredRowsShareARequest) {
  ASSERT_OK_AND_ASSIGN(const net::OpenedModel model, Open());
  const auto row = [](int64_t i) {
    return Range{0, 1}.Shifted(i * 77 % kRows);
  };
  for (int i = 0; i < 500; ++i)
    model.weights->WillRead(kEmbedding, row(i), {0, kColumns});
  for (int i = 0; i < 500; ++i)
    ExpectSame(*model.weights, row(i), {0, kColumns});
  EXPECT_EQ(requests_, 1);
}

TEST_F(FilesTest, WrongAnnouncementsChangeNoByte) {
  ASSERT_OK_AND_ASSIGN(const net::OpenedModel model, Open());
  std::mt19937 random(1);
  const auto draw = [&](int64_t size, int64_t step) {
    const int64_t a = random() % (size / step);
    const int64_t b = random() % (size / step);
    return Range{std::min(a, b), std::max(a, b) + 1}.Scaled(step);
  };
  for (int i = 0; i < 200; ++i) {
    model.weights->WillRead(kEmbedding, draw(400, 1), draw(kColumns, 128));
    ExpectSame(*model.weights, draw(400, 1), draw(kColumns, 64));
  }
}

TEST_F(FilesTest, HoldsALimitedNumberOfUnfinishedChunks) {
  // A chunk is of one file, so taking turns makes one for each announcement.
  const auto stream = std::make_shared<FileStream>(link_);
  const std::unique_ptr<checkpoint::ReadableFile> files[] = {
      stream->Open(large()), stream->Open(large())};
  const std::string content = LargeFile(1);
  const auto read = [&](int64_t chunk, int64_t at) {
    const checkpoint::Runs one = {.offset = chunk * 3 + at, .bytes = 1};
    char byte = 0;
    ASSERT_OK(files[chunk % 2]->Read({&one, 1}, &byte));
    EXPECT_EQ(byte, content[one.offset]);
  };
  for (int64_t i = 0; i <= FileStream::kMaxChunks; ++i)
    files[i % 2]->WillRead({.offset = i * 3, .bytes = 3});
  read(0, 0);
  // Those ahead are on their way before anyone reads them.
  while (requests_ <= FileStream::kChunksAhead) std::this_thread::yield();
  for (int64_t i = 1; i <= FileStream::kMaxChunks; ++i) read(i, 0);
  read(1, 1);
  EXPECT_EQ(requests_, FileStream::kMaxChunks + 1);
  read(0, 1);
  EXPECT_EQ(requests_, FileStream::kMaxChunks + 2);
}

TEST_F(FilesTest, UsesTheFilesThatItHasAndStreamsTheRest) {
  own_.Write(kLarge, LargeFile(1));
  own_.Write(checkpoint::kWeightsIndexFile, "never read");
  fs::create_symlink("nowhere", fs::path(own_.path()) / kSmall);
  ASSERT_OK_AND_ASSIGN(const net::OpenedModel model, Open());
  ExpectSame(*model.weights, {0, 100}, {0, kColumns});
  EXPECT_EQ(streamed_, 0);
  float norm[kColumns];
  ASSERT_OK(model.weights->Read("model.norm.weight", {0, kColumns}, {0, 1},
                                DType::kF32, norm));
  EXPECT_EQ(streamed_, kColumns * 2);

  const WorkerFiles files(link_, "");
  EXPECT_OK(files.CheckUnchanged(source_));
  own_.Write(kLarge, LargeFile(2));
  EXPECT_THAT(files.CheckUnchanged(source_), FailsWith("changed while"));
}

TEST_F(FilesTest, RefusesAFileThatDiffersAndTellsNothingOfIt) {
  const std::string differs = std::string(kSmall) + " differs";
  own_.Write(kSmall, SmallFile(2));
  EXPECT_THAT(Open(), FailsWith(differs));
  own_.Write(kSmall, SmallFile(1).substr(0, 5000));
  EXPECT_THAT(Open(), AllOf(FailsWith(differs), FailsWith("shorter")));
  std::string other = Safetensors({{"secret", {1 << 20}}}, 1);
  other.resize(source_.files(1).size());
  own_.Write(kSmall, other);
  EXPECT_THAT(Open(), AllOf(FailsWith(differs), Not(FailsWith("truncated"))));
}

TEST_F(FilesTest, LooksInTheHubCache) {
  const std::string commit(40, 'a');
  const std::string snapshot = "models--some--model/snapshots/" + commit + "/";
  source_.set_location("some/model");
  source_.set_revision(commit);
  setenv("HF_HUB_CACHE", own_.path().c_str(), 1);
  EXPECT_OK(Open());
  EXPECT_GT(header_bytes_, 0);
  EXPECT_TRUE(fs::is_empty(own_.path()));
  own_.Write(snapshot + kLarge, LargeFile(1));
  own_.Write(snapshot + kSmall, SmallFile(1));
  EXPECT_OK(Open());
  EXPECT_EQ(header_bytes_, 0);
  source_.set_revision("../snapshots/" + commit);
  EXPECT_OK(Open());
  EXPECT_GT(header_bytes_, 0);
  unsetenv("HF_HUB_CACHE");
}

// A file that it looked at would be refused as different.
TEST_F(FilesTest, APlanCannotLeadAWorkerElsewhere) {
  const std::string decoy = own_.Write(kSmall, "other");
  const TempDir empty;
  EXPECT_OK(Open(empty.path()));
  EXPECT_THAT(Open(empty.path() + "/typo"), FailsWith("typo is not a folder"));

  source_.set_location(decoy + '\0');
  EXPECT_OK(Open());
  source_.set_location(own_.path());
  own_.Write("notes.txt", "other");
  source_.mutable_files(1)->set_name("notes.txt");
  EXPECT_THAT(Open(), FailsWith("cannot stream the coordinator's notes.txt"));
  for (const std::string& name :
       {decoy, std::string("../a.safetensors"),
        std::string("notes.txt") + '\0' + ".safetensors"}) {
    source_.mutable_files(1)->set_name(name);
    EXPECT_THAT(Open(), FailsWith("not within a folder"));
  }
}

TEST_F(FilesTest, ServesOnlyEntriesOfManifestsThatAreHeld) {
  EXPECT_OK(Ask(large(), {{0, 8}}));
  for (const std::string& name :
       {std::string(kSmall), "./" + large().name(),
        folder_.path() + "/" + large().name(), std::string()}) {
    v1::WeightsFile file = large();
    file.set_name(name);
    EXPECT_EQ(Ask(file, {{0, 8}}).code(), Code::kNotFound) << name;
  }
  v1::WeightsFile file = large();
  file.set_hash(file.hash() + 1);
  EXPECT_EQ(Ask(file, {{0, 8}}).code(), Code::kNotFound);
  file = large();
  file.set_size(file.size() + 1);
  EXPECT_EQ(Ask(file, {{0, 8}}).code(), Code::kNotFound);
  model_.reset();
  EXPECT_EQ(Ask(large(), {{0, 8}}).code(), Code::kNotFound);
}

TEST_F(FilesTest, RefusesBadRuns) {
  constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();
  const int64_t size = large().size();
  EXPECT_OK(Ask(large(), {{size - 12, 2, 2, 10}, {0, 1, 1, -kHuge}}));
  for (const checkpoint::Runs& runs :
       std::vector<checkpoint::Runs>{{-1, 1},
                                     {size, 1},
                                     {0, 0},
                                     {1, kHuge},
                                     {kHuge, kHuge},
                                     {0, 1, -1, 1},
                                     {0, 2, 2, 1},
                                     {0, 1, 2, 0},
                                     {8, 1, 2, -4},
                                     {size - 11, 2, 2, 10},
                                     {0, 1, 3, kHuge},
                                     {0, 1, kHuge, 2}}) {
    EXPECT_EQ(Ask(large(), {runs}).code(), Code::kOutOfRange)
        << runs.offset << " " << runs.bytes << " " << runs.count;
  }
  EXPECT_OK(Ask(large(), {{0, checkpoint::kMaxFileRequestBytes}}));
  EXPECT_THAT(Ask(large(), {{0, checkpoint::kMaxFileRequestBytes}, {0, 1}}),
              FailsWith("1048576 bytes at most"));
  for (const int count : {0, checkpoint::kMaxFileRequestRuns + 1}) {
    EXPECT_THAT(Ask(large(), std::vector<checkpoint::Runs>(count, {0, 1})),
                FailsWith("1 to 4096"));
  }
}

TEST_F(FilesTest, NeedsTheCredential) {
  link_.add_credentials = nullptr;
  EXPECT_EQ(Open().status().code(), Code::kUnauthenticated);
}

TEST_F(FilesTest, CancelledRequestsLeaveRoomForOthers) {
  const checkpoint::Runs runs = {0, 64 * kKiB};
  for (int round = 0; round < 10; ++round) {
    std::deque<FileCall> calls;
    for (int i = 0; i < 60; ++i)
      calls.emplace_back(link_, large(), std::span(&runs, 1));
    ASSERT_OK(calls[20].Wait());
  }
}

TEST_F(FilesTest, NoticesOneFlippedByteAnywhereInAWorkersCopy) {
  const std::string paths[] = {own_.Write(kLarge, LargeFile(1)),
                               own_.Write(kSmall, SmallFile(1))};
  std::mt19937_64 random(1);
  for (int round = 0; round < 40; ++round) {
    ASSERT_OK(Open());
    const std::string& path = paths[round % 2];
    const int64_t size = source_.files(round % 2).size();
    const int64_t ends[] = {0, 9, size - 1};
    const int64_t offset =
        round < 6 ? ends[round / 2] : static_cast<int64_t>(random() % size);
    const int bits = 1 + static_cast<int>(random() % 255);
    FlipBits(path, offset, bits);
    EXPECT_THAT(Open(), FailsWith(path + " differs")) << "byte " << offset;
    FlipBits(path, offset, bits);
  }
}

TEST_F(FilesTest, NoticesAByteThatFlipsAfterTheFileWasOpened) {
  const std::string own = own_.Write(kLarge, LargeFile(1));
  const TempDir empty;
  ASSERT_OK_AND_ASSIGN(const net::OpenedModel copied, Open());
  ASSERT_OK_AND_ASSIGN(const net::OpenedModel streamed, Open(empty.path()));
  FlipBits(own, kMiB);
  EXPECT_THAT(Box(*copied.weights, {0, 1}, {0, 1}), FailsWith("changed while"));
  FlipBits(folder_.path() + "/" + kLarge, kMiB);
  EXPECT_THAT(Box(*streamed.weights, {0, 1}, {0, 1}), FailsWith("differs"));
}

TEST_F(FilesTest, AdvisesDeletingOnlyWhatMustBeACopy) {
  own_.Write(kSmall, SmallFile(2));
  EXPECT_THAT(Open(), AllOf(FailsWith("differs"), Not(FailsWith("delete"))));
  source_.set_location(folder_.path());
  EXPECT_THAT(Open(own_.path()), FailsWith("delete this copy"));
}

TEST_F(FilesTest, ServesNoOtherFileInThePlaceOfOne) {
  const std::string path = folder_.path() + "/" + kLarge;
  EXPECT_OK(Ask(large(), {{0, 8}}));
  fs::rename(path, path + ".old");
  EXPECT_EQ(Ask(large(), {{0, 8}}).code(), Code::kFailedPrecondition);
  fs::create_symlink(own_.Write("elsewhere", LargeFile(2)), path);
  EXPECT_THAT(Ask(large(), {{0, 8}}), FailsWith("differs from the one"));
  fs::rename(path + ".old", path);
  EXPECT_OK(Ask(large(), {{0, 8}}));
}

TEST_F(FilesTest, ABrokenConnectionIsUnavailable) {
  ASSERT_OK_AND_ASSIGN(const net::OpenedModel model, Open());
  server_.reset();
  EXPECT_EQ(Box(*model.weights, {0, 1}, {0, 1}).status().code(),
            Code::kUnavailable);
  EXPECT_EQ(Open().status().code(), Code::kUnavailable);
}

TEST_F(FilesTest, ADamagedReplyIsUnavailable) {
  Serve(std::make_unique<FaultyFiles>(/*silent=*/false));
  const absl::Status status = Open().status();
  EXPECT_THAT(status, FailsWith("damaged"));
  EXPECT_EQ(status.code(), Code::kUnavailable);
}

TEST_F(FilesTest, SilenceEndsByAnAbortOrTheDeadline) {
  Serve(std::make_unique<FaultyFiles>(/*silent=*/true));
  auto opened = std::async(std::launch::async, [&] { return Open().status(); });
  while (!static_cast<FaultyFiles&>(*service_).asked) std::this_thread::yield();
  aborted_ = true;
  EXPECT_EQ(opened.get().code(), Code::kCancelled);

  aborted_ = false;
  link_.timeout = std::chrono::milliseconds(20);
  EXPECT_EQ(Open().status().code(), Code::kUnavailable);
}

TEST_F(FilesTest, AnAdapterIsHeldToEveryByteOfItsFactors) {
  const std::string module = "base_model.model.model.layers.0.self_attn.q_proj";
  const std::string factor = module + ".lora_B.weight";
  const std::string path = folder_.Write(
      std::string("lora/") + adapter::kAdapterWeightsFile,
      Safetensors({{module + ".lora_A.weight", {64, 256}}, {factor, {256, 64}}},
                  1));
  folder_.Write("lora/adapter_config.json",
                R"({"peft_type": "LORA", "r": 64, "lora_alpha": 8,
                    "target_modules": ["q_proj"]})");
  ASSERT_OK_AND_ASSIGN(
      const adapter::AdapterSummary summary,
      adapter::InspectAdapter(folder_.path() + "/lora", local_.spec, [] {
        return std::unique_ptr<checkpoint::TensorSource>();
      }));
  const weights::AdapterRef held = std::make_shared<weights::Adapter>(
      weights::Adapter{.source = summary.source});
  shared_.Add(held);

  ASSERT_OK_AND_ASSIGN(
      const adapter::OpenedAdapter own,
      WorkerFiles(link_, "").OpenAdapter(held->source, local_.spec));
  EXPECT_EQ(streamed_, 0);
  ASSERT_OK_AND_ASSIGN(
      const adapter::OpenedAdapter streamed,
      WorkerFiles(link_, own_.path()).OpenAdapter(held->source, local_.spec));
  EXPECT_TRUE(streamed.Read(factor).value() == own.Read(factor).value());
  EXPECT_GT(streamed_, 256 * 64 * 2);

  FlipBits(path, held->source.files(0).size() - 1);
  EXPECT_THAT(own.Read(factor), FailsWith("changed while"));
  EXPECT_THAT(WorkerFiles(link_, "").OpenAdapter(held->source, local_.spec),
              FailsWith("differs"));
  EXPECT_EQ(streamed.Read(factor).status().code(), Code::kFailedPrecondition);
}

}  // namespace
}  // namespace anyshard::loader
