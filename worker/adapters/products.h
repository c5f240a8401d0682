#ifndef ANYSHARD_WORKER_ADAPTERS_PRODUCTS_H_
#define ANYSHARD_WORKER_ADAPTERS_PRODUCTS_H_

#include <map>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "worker/adapters/bank.h"

namespace anyshard::lora {

// What adapters add to a step. Which adapter a token has is device data, so the
// calls to the back end depend only on the bank and on the number of tokens.
// Tokens without an adapter are never touched.
class AdapterProducts {
 public:
  static constexpr int32_t kNone = -1;

  // Borrows both arguments.
  static absl::StatusOr<std::unique_ptr<AdapterProducts>> Create(
      const AdapterBank& bank, runner::Workspace& memory);

  // The 32-bit words for each token that must be free behind a branch's sums.
  int64_t spare_words() const { return spare_words_; }

  // Starts a step, given each token's adapter: kNone, or one that the bank
  // holds.
  void Upload(std::span<const int32_t> slots);

  // Starts the branch that begins with `block`. Its `sums` are dense.
  void Begin(const loader::LoadedBlock& block, View sums);
  // Adds to the sums. Only a token's owner adds anything but zeros.
  void Embed(const loader::LoadedBlock& block,
             const runner::Batch& batch) const;
  // Adds to `out`, the product of `x` with this weight.
  void Project(const loader::LoadedBlock& block, model::Role role, View x,
               View out) const;
  // Notes each token's chosen `experts`, of which `first` is number 0. Products
  // with the weights of `first` are then those with the chosen experts'.
  void Choose(const loader::LoadedBlock& first, View experts) const;
  // Choice j adds from column j * out_step on.
  void ProjectChosen(const loader::LoadedBlock& first, model::Role role, View x,
                     View out, int64_t out_step) const;
  // Puts partial sums of the first factor of kOutput behind the sums.
  void ProjectOut(const loader::LoadedBlock& block, View x) const;
  // How many elements behind the sums the reduction must take along.
  int64_t partials() const;
  // After the reduction, adds the products with the second factors to `total`.
  void Finish(View total, View overflows) const;

  // Like Project, for the head and the step's tokens in the I32 `rows`.
  void ProjectHead(const loader::LoadedBlock& head, View rows, View x,
                   View out) const;

 private:
  explicit AdapterProducts(const AdapterBank& bank)
      : bank_(bank), sites_(bank.sites()), backend_(bank.rank().backend) {}

  absl::Status Allocate(runner::Workspace& memory);
  absl::Status AllocateForExperts(runner::Workspace& memory);
  // The entries of a set of this many lanes that each token uses.
  View Entries(const Site& site, int64_t lanes) const;
  // Part of the room behind the sums, with r values for each lane that is used.
  View Room(const Site& site, int64_t offset, DType dtype) const;
  void ApplyFirst(const SiteId& id, View x, int64_t atom, View out) const;

  const AdapterBank& bank_;
  const Sites& sites_;
  Backend& backend_;
  int64_t spare_words_ = 0;

  std::map<int64_t, View> entries_;  // By the number of lanes.
  // A routed entry depends on an expert, known only to the device, and on a
  // slot. Two look-ups give it. The first picks the expert's row of entries,
  // which has one for each slot and a last for none. The second picks from it.
  std::map<int64_t, View> entries_of_experts_;  // By the number of experts.
  View candidates_;
  std::map<int64_t, View> picks_;  // By the number that a token chooses.
  View chosen_entries_;
  View head_entries_;
  View head_values_;

  int64_t tokens_ = 0;
  View sums_;
  const BranchRoom* room_ = nullptr;
};

}  // namespace anyshard::lora

#endif  // ANYSHARD_WORKER_ADAPTERS_PRODUCTS_H_
