#include "coordinator/engine/engine.h"

#include <atomic>
#include <chrono>
#include <memory>
#include <thread>

#include "gtest/gtest.h"
#include "tests/coordinator/test_model.h"

namespace anyshard::engine {
namespace {

using std::chrono::milliseconds;

struct CountingLink final : WorkerLink {
  void Send(const v1::CoordinatorMessage& message) override {
    if (message.has_lease()) ++leases;
  }
  void Close(const absl::Status& /*reason*/) override { closed = true; }

  std::atomic<int> leases = 0;
  std::atomic<bool> closed = false;
};

TEST(EngineTest, BacklogCostsNoWorkerItsLease) {
  Engine engine(std::make_shared<weights::ModelWeights>(
                    weights::ModelWeights{.spec = TestModel()}),
                {.worker_timeout = milliseconds(1000), .workers = 2});
  const auto link = std::make_shared<CountingLink>();
  const membership::WorkerId worker = engine.Connect(link);
  v1::WorkerMessage message;
  *message.mutable_registration() = WorkerOn("a");
  engine.Receive(worker, message);

  // Each takes little time, and all take longer than a lease lasts. The last
  // ends only when the worker has heard something.
  std::atomic<bool> caught_up = false;
  const membership::WorkerId nobody{1000};
  for (int i = 0; i < 15; ++i) {
    engine.DrainWorker(nobody, [](const absl::Status& /*outcome*/) {
      std::this_thread::sleep_for(milliseconds(100));
    });
  }
  int leases_in_backlog = 0;
  engine.DrainWorker(nobody, [&](const absl::Status& /*outcome*/) {
    for (int i = 0; i < 600 && link->leases < 2; ++i)
      std::this_thread::sleep_for(milliseconds(100));
    leases_in_backlog = link->leases - 1;
    caught_up = true;
  });
  message.mutable_heartbeat();
  while (!caught_up) {
    engine.Receive(worker, message);
    std::this_thread::sleep_for(milliseconds(20));
  }
  EXPECT_EQ(engine.Report().status.workers_size(), 1);
  EXPECT_FALSE(link->closed);
  EXPECT_GT(leases_in_backlog, 0);
}

}  // namespace
}  // namespace anyshard::engine
