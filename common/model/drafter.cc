#include "common/model/drafter.h"

#include <memory>
#include <utility>

namespace anyshard::model {

void AttachDrafter(ModelSpec drafter, ModelSpec& model) {
  const int head = model.head();
  const int first = head + 1;
  for (BlockSpec block : drafter.blocks) {
    block.drafts = true;
    block.layer = model.layers - 1;
    block.owned_state *= 2;
    block.shared_state *= 2;
    block.cache.module.clear();  // An FP8 cache has no scales for it.
    if (block.tied_to) *block.tied_to += first;
    if (block.cache.shared_with) *block.cache.shared_with += first;
    model.blocks.push_back(std::move(block));
  }
  if (drafter.is_prediction_layer()) {
    // The head is always in the same stage.
    model.blocks[first].tied_to = model.blocks[head].tied_to ? head : 0;
    model.blocks.back().tied_to = head;
  }
  model.drafter = std::make_shared<const ModelSpec>(std::move(drafter));
}

}  // namespace anyshard::model
