#include "worker/adapters/sites.h"

#include "common/adapter/adapter.h"
#include "common/model/slicing.h"

namespace anyshard::lora {
namespace {

void AddLane(Site& site, int64_t width) {
  const Site::Run last = site.runs.empty() ? Site::Run() : site.runs.back();
  if (site.runs.empty() || last.outputs.size() != width * last.lanes.size()) {
    site.runs.push_back(
        {{site.lanes, site.lanes}, {last.outputs.end, last.outputs.end}});
  }
  site.runs.back().lanes.end = ++site.lanes;
  site.runs.back().outputs.end += width;
}

Site Describe(const loader::LoadedBlock& block,
              const model::WeightSpec& weight) {
  Site site{.own_inputs = weight.form != model::Form::kMatrix};
  if (site.own_inputs) {
    for (const loader::Linear::Piece& piece : block.linear(weight.role).pieces)
      AddLane(site, piece.rows.size());
    return site;
  }
  for (const model::Segment& segment : weight.segments)
    AddLane(site,
            model::SliceOf(*block.spec, segment.rows, block.owned).size());
  return site;
}

Site DescribeExperts(const model::BlockSpec& router, model::Role role) {
  const auto& experts = std::get<model::Experts>(router.parameters);
  return {.lanes = experts.count,
          .chosen = experts.router.chosen,
          .own_inputs = role == model::Role::kOutput,
          .runs = {{.lanes = {0, experts.count}}}};
}

}  // namespace

Sites::Sites(const runner::RankContext& rank,
             std::span<const loader::LoadedBlock> blocks)
    : pitch(RoundUp(rank.plan.capacity.adapter_rank,
                    adapter::kAdapterRankAlignment)) {
  if (rank.plan.capacity.adapters == 0) return;
  std::map<int, std::vector<SiteId>> members;
  const loader::LoadedBlock* leader = &blocks.front();
  for (const loader::LoadedBlock& block : blocks) {
    const bool expert = block.spec->kind == model::BlockKind::kExpert;
    if (!block.spec->is_follower()) leader = &block;
    std::vector<SiteId>& own = members[leader->index];
    for (const model::WeightSpec& weight : block.spec->weights) {
      if (expert ? block.spec->expert > 0 || !weight.is_matrix()
                 : !HasSite(block, weight))
        continue;
      own.push_back(SiteOf(block, weight.role));
      sites[own.back()] = expert ? DescribeExperts(*leader->spec, weight.role)
                                 : Describe(block, weight);
    }
  }

  const int64_t sum_words = rank.plan.exact ? 2 : 1;
  for (const auto& [branch, ids] : members) {
    BranchRoom& room = rooms[branch];
    for (const SiteId& id : ids) {
      if (id.second != model::Role::kOutput) continue;
      Site& site = sites[id];
      room.outputs.push_back(id);
      site.partials = room.words;
      room.words += site.Used(site.lanes) * pitch * sum_words;
    }
    room.partial_words = room.words;
    for (const SiteId& id : ids) {
      Site& site = sites[id];
      site.values = room.words;
      room.words += site.Used(site.lanes) * pitch;
    }
  }
}

}  // namespace anyshard::lora
