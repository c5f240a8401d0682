#include "gtest/gtest.h"
#include "tests/worker/net/ucx/rank_process.h"
#include "worker/net/ucx/ucx_collective.h"

int main(int argc, char** argv) {
  anyshard::ucx::ReclaimSignalsFromUcx();
  anyshard::ucx::RankProcess::RunIfChild(argc, argv);
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
