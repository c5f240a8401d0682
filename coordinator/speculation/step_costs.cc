#include "coordinator/speculation/step_costs.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace anyshard::speculation {
namespace {

// What is expected of an unknown machine, between a CPU and a slow link.
constexpr double kPriors[] = {0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9};
constexpr double kPriorDeviation = 0.3;
constexpr double kNeighbourCorrelation = 0.7;
// Of the logarithm of a ratio.
constexpr double kNoise = 0.15;
// A step that was held up counts as no further off than this, in deviations.
constexpr double kMostSurprise = 2;
// In each step, since contexts and loads change.
constexpr double kForgetting = 2e-4;

}  // namespace

StepCosts::StepCosts() { Forget(1); }

StepCosts::Vector StepCosts::Between(double from, double to) {
  Vector shares = {};
  double low = std::log(from), high = std::log(to);
  for (int i = 0; i + 1 < kOctaves; ++i) {
    shares[i] = std::clamp(high, 0.0, std::numbers::ln2) -
                std::clamp(low, 0.0, std::numbers::ln2);
    low -= std::numbers::ln2;
    high -= std::numbers::ln2;
  }
  shares.back() = std::max(high, 0.0) - std::max(low, 0.0);
  return shares;
}

double StepCosts::Dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

StepCosts::Vector StepCosts::Spread(const Vector& x) const {
  Vector product = {};
  for (int i = 0; i < kOctaves; ++i) product[i] = Dot(covariance_[i], x);
  return product;
}

void StepCosts::Forget(double share) {
  for (int i = 0; i < kOctaves; ++i) {
    exponents_[i] = std::lerp(exponents_[i], kPriors[i], share);
    for (int j = 0; j < kOctaves; ++j) {
      covariance_[i][j] =
          std::lerp(covariance_[i][j],
                    kPriorDeviation * kPriorDeviation *
                        std::pow(kNeighbourCorrelation, std::abs(i - j)),
                    share);
    }
  }
}

void StepCosts::Observe(int from, int to, double ratio) {
  Forget(kForgetting);
  const Vector x = Between(from, to);
  const Vector spread = Spread(x);
  const double variance = Dot(x, spread) + kNoise * kNoise;
  const double limit = kMostSurprise * std::sqrt(variance);
  const double surprise =
      std::clamp(std::log(ratio) - Dot(x, exponents_), -limit, limit);
  for (int i = 0; i < kOctaves; ++i) {
    const double gain = spread[i] / variance;
    exponents_[i] = std::clamp(exponents_[i] + gain * surprise, 0.0, 1.0);
    for (int j = 0; j < kOctaves; ++j) covariance_[i][j] -= gain * spread[j];
  }
}

double StepCosts::Growth(double from, double to) const {
  return std::exp(Dot(Between(from, to), exponents_));
}

double StepCosts::HopedGrowth(double from, double to) const {
  const Vector x = Between(from, to);
  return std::exp(
      std::max(0.0, Dot(x, exponents_) - std::sqrt(Dot(x, Spread(x)))));
}

}  // namespace anyshard::speculation
