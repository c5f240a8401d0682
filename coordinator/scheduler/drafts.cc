#include "coordinator/scheduler/drafts.h"

#include <numeric>
#include <utility>

namespace anyshard::scheduler {

speculation::Draft Drafts::Best(std::span<const int32_t> tokens, int most) {
  speculation::Draft best;
  double best_gain = 0;
  speculation::Drafter* const drafters[] = {&forced, &proposed, own.get()};
  for (speculation::Drafter* drafter : drafters) {
    speculation::Draft draft = drafter->Continue(tokens, most);
    const std::vector<double> chances = speculation::ChancesOf(draft);
    const double gain = std::reduce(chances.begin(), chances.end());
    if (gain <= best_gain) continue;
    best_gain = gain;
    best = std::move(draft);
  }
  return best;
}

}  // namespace anyshard::scheduler
