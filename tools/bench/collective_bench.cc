// Times F64 all-reduces between two processes on this host.

#include <vector>

#include "benchmark/benchmark.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "tests/worker/net/ucx/rank_process.h"
#include "worker/net/ucx/ucx_collective.h"

namespace anyshard {
namespace {

void AllReduce(benchmark::State& state) {
  const bool shared_memory = state.range(0) != 0;
  std::vector<double> data(state.range(1) * kKiB / sizeof(double));
  const ucx::RankProcess peer(shared_memory, std::ssize(data));
  auto created = ucx::UcxCollective::Create(
      {.interface = "lo", .shared_memory = shared_memory});
  ANYSHARD_CHECK(created.ok());
  ucx::UcxCollective& collective = **created;
  ANYSHARD_CHECK(peer.Connect(collective).ok());
  const auto reduce = [&] {
    ANYSHARD_CHECK(
        collective.AllReduce({0, 2}, DType::kF64, data.data(), std::ssize(data))
            .ok());
  };
  for (int warm_up = 0; warm_up < 10; ++warm_up) reduce();
  while (state.KeepRunning()) reduce();
  state.SetLabel(collective.TransportTo(1));
}

BENCHMARK(AllReduce)
    ->ArgNames({"shared_memory", "KiB"})
    ->ArgsProduct({{1, 0}, {8, 128, 160, 4096}})
    ->UseRealTime()
    ->MinTime(0.25)
    ->Unit(benchmark::kMicrosecond);

}  // namespace
}  // namespace anyshard

int main(int argc, char** argv) {
  anyshard::ucx::ReclaimSignalsFromUcx();
  anyshard::ucx::RankProcess::RunIfChild(argc, argv);
  benchmark::Initialize(&argc, argv);
  benchmark::RunSpecifiedBenchmarks();
}
