#include "worker/adapters/products.h"

#include <algorithm>
#include <vector>

#include "common/model/slicing.h"

namespace anyshard::lora {
namespace {

// GatherRows copies bits, whatever they stand for.
void GatherIntegers(Backend& backend, View x, View indices, View out) {
  x.dtype = out.dtype = DType::kF32;
  backend.Run(ops::GatherRows{x, indices, out});
}

}  // namespace

absl::StatusOr<std::unique_ptr<AdapterProducts>> AdapterProducts::Create(
    const AdapterBank& bank, runner::Workspace& memory) {
  std::unique_ptr<AdapterProducts> products(new AdapterProducts(bank));
  RETURN_IF_ERROR(products->Allocate(memory));
  return products;
}

absl::Status AdapterProducts::Allocate(runner::Workspace& memory) {
  for (const auto& [block, room] : sites_.rooms)
    spare_words_ = std::max(spare_words_, room.words);
  for (const auto& [id, site] : sites_.sites) {
    if (site.chosen > 0) {
      entries_of_experts_[site.lanes] = {};
      picks_[site.chosen] = {};
      continue;
    }
    entries_[site.lanes] = {};
    for (const Site::Run& run : site.runs) entries_[run.lanes.size()] = {};
  }
  const int64_t tokens = bank_.rank().plan.capacity.step_tokens;
  for (auto& [lanes, entries] : entries_) {
    ASSIGN_OR_RETURN(entries, memory.Make(DType::kI32, tokens, lanes));
  }
  const int64_t rows = bank_.rank().plan.capacity.logit_rows;
  ASSIGN_OR_RETURN(head_entries_, memory.MakeRecords<int32_t>(rows));
  ASSIGN_OR_RETURN(head_values_, memory.Make(DType::kF32, rows, sites_.pitch));
  return picks_.empty() ? absl::OkStatus() : AllocateForExperts(memory);
}

absl::Status AdapterProducts::AllocateForExperts(runner::Workspace& memory) {
  const int64_t columns = bank_.slots() + 1;
  for (auto& [experts, table] : entries_of_experts_) {
    std::vector<int32_t> entries(experts * columns, kNone);
    for (int64_t expert = 0; expert < experts; ++expert) {
      for (int64_t slot = 0; slot < bank_.slots(); ++slot)
        entries[expert * columns + slot] =
            static_cast<int32_t>(slot * experts + expert);
    }
    ASSIGN_OR_RETURN(table, memory.Make(DType::kI32, experts, columns));
    backend_.Upload(entries.data(), table);
  }
  const int64_t tokens = bank_.rank().plan.capacity.step_tokens;
  for (auto& [chosen, picks] : picks_) {
    ASSIGN_OR_RETURN(picks, memory.MakeRecords<int32_t>(tokens * chosen));
  }
  const int64_t choices = tokens * picks_.rbegin()->first;
  ASSIGN_OR_RETURN(candidates_, memory.Make(DType::kI32, choices, columns));
  ASSIGN_OR_RETURN(chosen_entries_, memory.MakeRecords<int32_t>(choices));
  return absl::OkStatus();
}

void AdapterProducts::Upload(std::span<const int32_t> slots) {
  tokens_ = std::ssize(slots);
  std::vector<int32_t> words;
  for (const auto& [lanes, entries] : entries_) {
    words.clear();
    for (const int32_t slot : slots) {
      for (int64_t lane = 0; lane < lanes; ++lane)
        words.push_back(
            slot == kNone ? kNone : static_cast<int32_t>(slot * lanes + lane));
    }
    backend_.Upload(words.data(), entries.Rows({0, tokens_}));
  }
  for (const auto& [chosen, picks] : picks_) {
    words.clear();
    for (const int32_t slot : slots) {
      for (int64_t j = 0; j < chosen; ++j) {
        words.push_back(
            static_cast<int32_t>(std::ssize(words) * candidates_.columns +
                                 (slot == kNone ? bank_.slots() : slot)));
      }
    }
    runner::UploadRecords(backend_, words, picks);
  }
}

View AdapterProducts::Entries(const Site& site, int64_t lanes) const {
  return runner::Reshape(site.chosen > 0 ? chosen_entries_ : entries_.at(lanes),
                         tokens_, site.Used(lanes));
}

View AdapterProducts::Room(const Site& site, int64_t offset,
                           DType dtype) const {
  auto* behind = static_cast<float*>(sums_.Rows({tokens_, tokens_}).address);
  return View::Dense(behind + offset * tokens_, dtype, tokens_,
                     site.Used(site.lanes) * sites_.pitch);
}

void AdapterProducts::Begin(const loader::LoadedBlock& block, View sums) {
  sums_ = sums;
  room_ = &sites_.rooms.at(block.index);
  backend_.Zero(View::Dense(sums.Rows({tokens_, tokens_}).address, DType::kF32,
                            tokens_, room_->words));
}

void AdapterProducts::Embed(const loader::LoadedBlock& block,
                            const runner::Batch& batch) const {
  for (int slot = 0; slot < bank_.slots(); ++slot) {
    const AdapterBank::Lookup& lookup = bank_.lookup(slot);
    if (lookup.table == nullptr) continue;
    const Site& site = sites_.sites.at(SiteOf(block, model::Role::kEmbedding));
    const View values = runner::Reshape(Room(site, site.values, DType::kF32),
                                        tokens_, lookup.rank);
    backend_.Run(ops::Embed{*lookup.table, block.owned, batch.tokens,
                            batch.last_tokens, values});
    backend_.Run(
        ops::GroupedMatMul{.x = values,
                           .weights = lookup.second.get(),
                           .choices = Entries(site, 1),
                           .atom = RoundUp(lookup.rank, quant::kQuantBlock),
                           .out = sums_});
  }
}

void AdapterProducts::ApplyFirst(const SiteId& id, View x, int64_t atom,
                                 View out) const {
  const Site& site = sites_.sites.at(id);
  const View entries = Entries(site, site.lanes);
  backend_.Run(ops::GroupedMatMul{
      .x = x,
      .x_step = site.own_inputs ? x.columns / entries.columns : 0,
      .weights = bank_.sets(id)->firsts.get(),
      .choices = entries,
      .atom = atom,
      .out = out,
      .out_step = sites_.pitch});
}

void AdapterProducts::Project(const loader::LoadedBlock& block,
                              model::Role role, View x, View out) const {
  const SiteId id = SiteOf(block, role);
  const SiteSets* sets = bank_.sets(id);
  if (sets == nullptr) return;
  const Site& site = sites_.sites.at(id);
  const View values = Room(site, site.values, DType::kF32);
  ApplyFirst(id, x, /*atom=*/0, values);
  for (size_t i = 0; i < site.runs.size(); ++i) {
    const Site::Run& run = site.runs[i];
    if (sets->seconds[i] == nullptr) continue;
    backend_.Run(
        ops::GroupedMatMul{.x = values.Columns(run.lanes.Scaled(sites_.pitch)),
                           .x_step = sites_.pitch,
                           .weights = sets->seconds[i].get(),
                           .choices = Entries(site, run.lanes.size()),
                           .out = out.Columns(run.outputs),
                           .out_step = run.outputs.size() / run.lanes.size()});
  }
}

void AdapterProducts::Choose(const loader::LoadedBlock& first,
                             View experts) const {
  const std::vector<model::WeightSpec>& weights = first.spec->weights;
  if (std::none_of(weights.begin(), weights.end(),
                   [&](const model::WeightSpec& weight) {
                     return bank_.sets(SiteOf(first, weight.role)) != nullptr;
                   })) {
    return;
  }
  const Site& site = sites_.sites.at(SiteOf(first, model::Role::kInput));
  const Range choices = {0, experts.size()};
  const View candidates = candidates_.Rows(choices);
  GatherIntegers(backend_, entries_of_experts_.at(site.lanes),
                 runner::Reshape(experts, experts.size(), 1), candidates);
  GatherIntegers(backend_, runner::Reshape(candidates, candidates.size(), 1),
                 picks_.at(site.chosen).Rows(choices),
                 chosen_entries_.Rows(choices));
}

void AdapterProducts::ProjectChosen(const loader::LoadedBlock& first,
                                    model::Role role, View x, View out,
                                    int64_t out_step) const {
  const SiteId id = SiteOf(first, role);
  const SiteSets* sets = bank_.sets(id);
  if (sets == nullptr) return;
  const Site& site = sites_.sites.at(id);
  const View values = Room(site, site.values, DType::kF32);
  ApplyFirst(id, x, /*atom=*/0, values);
  backend_.Run(ops::GroupedMatMul{.x = values,
                                  .x_step = sites_.pitch,
                                  .weights = sets->seconds.front().get(),
                                  .choices = Entries(site, site.lanes),
                                  .out = out,
                                  .out_step = out_step});
}

void AdapterProducts::ProjectOut(const loader::LoadedBlock& block,
                                 View x) const {
  const SiteId id = SiteOf(block, model::Role::kOutput);
  const SiteSets* sets = bank_.sets(id);
  if (sets == nullptr || sets->firsts == nullptr) return;
  const Site& site = sites_.sites.at(id);
  ApplyFirst(id, x, model::AtomInputs(*block.spec),
             Room(site, site.partials, sums_.dtype));
}

int64_t AdapterProducts::partials() const {
  return tokens_ * room_->partial_words * SizeOf(DType::kF32) /
         SizeOf(sums_.dtype);
}

void AdapterProducts::Finish(View total, View overflows) const {
  for (const SiteId& id : room_->outputs) {
    const SiteSets* sets = bank_.sets(id);
    if (sets == nullptr) continue;
    const Site& site = sites_.sites.at(id);
    View values = Room(site, site.partials, sums_.dtype);
    if (values.dtype != DType::kF32) {
      const View rounded = Room(site, site.values, DType::kF32);
      backend_.Run(ops::AddToResidual{values, {}, rounded, overflows, {}});
      values = rounded;
    }
    backend_.Run(ops::GroupedMatMul{.x = values,
                                    .x_step = sites_.pitch,
                                    .weights = sets->seconds.front().get(),
                                    .choices = Entries(site, site.lanes),
                                    .out = total});
  }
}

void AdapterProducts::ProjectHead(const loader::LoadedBlock& head, View rows,
                                  View x, View out) const {
  const SiteSets* sets = bank_.sets(SiteOf(head, model::Role::kInput));
  if (sets == nullptr) return;
  const View entries = head_entries_.Rows({0, x.rows});
  const View values = head_values_.Rows({0, x.rows});
  GatherIntegers(backend_, entries_.at(1), rows, entries);
  backend_.Zero(values);
  backend_.Run(ops::GroupedMatMul{.x = x,
                                  .weights = sets->firsts.get(),
                                  .choices = entries,
                                  .out = values});
  backend_.Run(ops::GroupedMatMul{.x = values,
                                  .weights = sets->seconds.front().get(),
                                  .choices = entries,
                                  .out = out});
}

}  // namespace anyshard::lora
