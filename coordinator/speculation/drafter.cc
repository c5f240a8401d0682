#include "coordinator/speculation/drafter.h"

namespace anyshard::speculation {

std::vector<double> ChancesOf(std::span<const Guess> draft) {
  std::vector<double> chances;
  chances.reserve(draft.size());
  double all = 1;
  for (const Guess& guess : draft) chances.push_back(all *= guess.chance);
  return chances;
}

}  // namespace anyshard::speculation
