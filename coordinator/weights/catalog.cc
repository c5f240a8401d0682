#include "coordinator/weights/catalog.h"

#include <xxhash.h>

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/net/model_source.h"

namespace anyshard::weights {
namespace {

uint64_t HashOf(const std::string& text) {
  return XXH3_64bits(text.data(), text.size());
}

}  // namespace

std::string DigestOf(const v1::ModelSource& source) {
  if (source.dummy_weights()) return "dummy";
  v1::ModelSource stored = net::WithoutDrafter(source);
  stored.clear_quantization();
  return absl::StrFormat("%016x", net::ContentHash(std::move(stored)));
}

uint64_t FingerprintOf(const v1::ShardPlan& plan,
                       const v1::Registration& worker, uint64_t settings) {
  const v1::Numerics& numerics = plan.numerics();
  // Only in exact mode are all GPUs of a plan known to compute alike.
  const std::string device =
      worker.device() + (numerics.exact() ? worker.gpu().arithmetic() : "");
  return HashOf(
      absl::StrCat(net::ContentHash(net::WithoutDrafter(plan.model())), " ",
                   numerics.exact(), " ", numerics.float32(), " ",
                   numerics.fp8_cache(), " ", device, " ", settings));
}

uint64_t FingerprintOf(const Adapter& adapter, uint64_t of_model) {
  return HashOf(absl::StrCat(of_model, " ", adapter.digest));
}

uint64_t BasisOf(const v1::ModelSource& source, const std::string& flags) {
  return HashOf(absl::StrCat(net::ContentHash(source), " ", flags));
}

CatalogKeeper::CatalogKeeper(const ModelWeights& model,
                             const AdapterMap& adapters)
    : origin_(model.source.location()) {
  if (!model.source.revision().empty())
    absl::StrAppend(&origin_, "@", model.source.revision());
  for (const auto& [name, adapter] : adapters)
    absl::StrAppend(&origin_, ",", name, "=", adapter->source.folder());
}

std::optional<v1::Catalog> CatalogKeeper::TakeUpdate(
    const ModelWeights& model, const AdapterMap& adapters) {
  if (!weights_changed_ && !limits_changed_) return std::nullopt;
  if (weights_changed_) ++changes_;
  weights_changed_ = limits_changed_ = false;
  v1::Catalog catalog;
  catalog.set_origin(origin_);
  catalog.set_changes(changes_);
  catalog.mutable_model()->set_folder(model.folder);
  catalog.mutable_model()->set_version(model.version);
  catalog.mutable_model()->set_digest(DigestOf(model.source));
  for (const auto& [name, adapter] : adapters) {
    v1::Catalog::Entry& entry = *catalog.add_adapters();
    entry.set_name(name);
    entry.set_folder(adapter->source.folder());
    entry.set_version(adapter->version);
    entry.set_digest(adapter->digest);
  }
  return catalog;
}

}  // namespace anyshard::weights
