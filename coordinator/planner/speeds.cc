#include "coordinator/planner/speeds.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <string>
#include <utility>

namespace anyshard::planner {
namespace {

// For what nobody has measured. The figures for GPUs are from data sheets.
constexpr DeviceSpeed kThread = {10e9, 50e9, 5e-6};
constexpr double kGpuPeak = 1e12;
constexpr double kGpuShareOfPeak = 0.7;
constexpr double kGpuProductsPerByte = 100;
constexpr double kGpuBlockSeconds = 25e-6;
constexpr LinkSpeed kNetwork = {50e-6, 1.25e9};
// NVLink and PCIe are each about this much slower than the memory of the GPUs
// that have them.
constexpr double kGpuLinkShareOfPeak = 1.0 / 16;
constexpr double kGpuLinkLatency = 5e-6;

// Speeds within this ratio are those of like machines.
constexpr double kNoise = 1.12;
// Paces are rounded, so that measuring again seldom changes a plan.
constexpr double kPacesPerOctave = 16;

bool IsKnown(double figure) { return std::isfinite(figure) && figure > 0; }

// Of the figures that are known. Zero if none is.
double Median(std::vector<double> figures) {
  std::erase_if(figures, std::not_fn(IsKnown));
  if (figures.empty()) return 0;
  std::sort(figures.begin(), figures.end());
  return (figures[(figures.size() - 1) / 2] + figures[figures.size() / 2]) / 2;
}

// Gives like figures their median, and unknown ones that of all.
void Smooth(std::vector<double>& figures, double otherwise) {
  const double typical = Median(figures);
  for (double& figure : figures) {
    if (!IsKnown(figure)) figure = typical > 0 ? typical : otherwise;
  }
  std::vector<double> sorted = figures;
  std::sort(sorted.begin(), sorted.end(), std::greater<>());
  std::map<double, double> smoothed;
  for (auto begin = sorted.begin(); begin != sorted.end();) {
    const auto end = std::find_if(begin, sorted.end(), [&](double figure) {
      return figure * kNoise < *begin;
    });
    for (const double median = Median({begin, end}); begin != end; ++begin)
      smoothed[*begin] = median;
  }
  for (double& figure : figures) figure = smoothed[figure];
}

// One figure of each worker's speed, for a thread. Those that share CPUs
// differ only by chance.
std::vector<double> PerThread(std::span<const v1::Registration> workers,
                              double (v1::Speed::*figure)() const) {
  using Cpus = std::pair<std::string, std::string>;
  std::map<Cpus, std::vector<double>> measured;
  for (const v1::Registration& worker : workers) {
    const int threads =
        std::max(1, std::min(worker.speed().threads(), worker.cpus()));
    measured[{worker.machine_id(), worker.cpu_set()}].push_back(
        (worker.speed().*figure)() / threads);
  }
  std::vector<double> figures;
  for (const v1::Registration& worker : workers)
    figures.push_back(
        Median(measured[{worker.machine_id(), worker.cpu_set()}]));
  return figures;
}

std::vector<UnitSpeed> OfThreads(std::span<const v1::Registration> workers) {
  const std::vector<double> measured =
      PerThread(workers, &v1::Speed::bytes_per_second);
  std::vector<double> bytes = measured;
  Smooth(bytes, kThread.bytes_per_second);
  std::vector<double> products =
      PerThread(workers, &v1::Speed::products_per_second);
  for (size_t i = 0; i < workers.size(); ++i) {
    if (measured[i] > 0 && products[i] == 0) {
      products[i] =
          measured[i] * kThread.products_per_second / kThread.bytes_per_second;
    }
  }
  Smooth(products, kThread.products_per_second);

  // A typical request is about half reading and half multiplying.
  std::vector<double> paces;
  for (size_t i = 0; i < workers.size(); ++i)
    paces.push_back(std::sqrt(bytes[i]) * std::sqrt(products[i]));
  Smooth(paces, 1);
  const double fastest = *std::max_element(paces.begin(), paces.end());
  std::vector<UnitSpeed> speeds;
  for (size_t i = 0; i < workers.size(); ++i) {
    const double steps =
        std::round(kPacesPerOctave * std::log2(paces[i] / fastest));
    speeds.push_back({{bytes[i], products[i], kThread.block_seconds},
                      std::exp2(steps / kPacesPerOctave),
                      measured[i] > 0});
  }
  return speeds;
}

double PeakOf(const v1::Registration& worker) {
  const auto peak = static_cast<double>(worker.gpu().bytes_per_second());
  return peak > 0 ? peak : kGpuPeak;
}

std::vector<UnitSpeed> OfGpus(std::span<const v1::Registration> workers) {
  const bool known = std::all_of(workers.begin(), workers.end(),
                                 [](const v1::Registration& worker) {
                                   return worker.gpu().bytes_per_second() > 0;
                                 });
  double fastest = 0;
  for (const v1::Registration& worker : workers)
    fastest = std::max(fastest, PeakOf(worker));
  std::vector<UnitSpeed> speeds;
  for (const v1::Registration& worker : workers) {
    const double peak = known ? PeakOf(worker) : fastest;
    speeds.push_back(
        {{kGpuShareOfPeak * peak, kGpuProductsPerByte * peak, kGpuBlockSeconds},
         peak / fastest,
         known});
  }
  return speeds;
}

}  // namespace

std::vector<UnitSpeed> UnitSpeeds(std::span<const v1::Registration> workers) {
  return workers.front().has_gpu() ? OfGpus(workers) : OfThreads(workers);
}

bool ShareCpus(const v1::Registration& a, const v1::Registration& b) {
  return !a.has_gpu() && a.cpu_set() == b.cpu_set() &&
         (!a.cpu_set().empty() || a.machine_id() == b.machine_id());
}

bool AreAdjacent(const v1::Registration& a, const v1::Registration& b) {
  return a.memory_domain() == b.memory_domain() &&
         (!a.memory_domain().empty() || a.machine_id() == b.machine_id());
}

LinkSpeed LinkBetween(const v1::Registration& a, const v1::Registration& b,
                      const v1::Link& measured) {
  if (AreAdjacent(a, b)) {
    if (!a.has_gpu()) return kSharedMemoryLink;
    return {kGpuLinkLatency,
            kGpuLinkShareOfPeak * std::min(PeakOf(a), PeakOf(b))};
  }
  LinkSpeed link = kNetwork;
  if (IsKnown(measured.latency_seconds()))
    link.latency = measured.latency_seconds();
  if (IsKnown(measured.bytes_per_second()))
    link.bytes_per_second = measured.bytes_per_second();
  return link;
}

}  // namespace anyshard::planner
