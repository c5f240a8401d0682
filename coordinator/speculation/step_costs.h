#ifndef ANYSHARD_COORDINATOR_SPECULATION_STEP_COSTS_H_
#define ANYSHARD_COORDINATOR_SPECULATION_STEP_COSTS_H_

#include <array>

namespace anyshard::speculation {

// Learns how the time of a step grows with its tokens.
//
// That time drifts with the contexts and with the machine, so only ratios are
// learned. It grows as a power of the tokens: near 0 while the step waits for
// memory or the network, and near 1 once it computes. Each doubling of the
// tokens has an exponent of its own, and a Kalman filter estimates them all.
class StepCosts {
 public:
  StepCosts();

  // Of two steps in a row, that of `to` tokens took `ratio` times as long as
  // that of `from`.
  void Observe(int from, int to, double ratio);

  // The likeliest such ratio.
  double Growth(double from, double to) const;
  // The same if it is as low as the evidence lets one hope. Going by this, a
  // size that has not been measured is tried. `to` is at least `from`.
  double HopedGrowth(double from, double to) const;

 private:
  static constexpr int kOctaves = 7;  // The last has no end.
  using Vector = std::array<double, kOctaves>;

  // How much of the logarithm of to / from lies in each octave.
  static Vector Between(double from, double to);
  static double Dot(const Vector& a, const Vector& b);
  // The product of the covariance and `x`.
  Vector Spread(const Vector& x) const;
  // Moves all that it knows by this share towards knowing nothing.
  void Forget(double share);

  Vector exponents_ = {};
  std::array<Vector, kOctaves> covariance_ = {};
};

}  // namespace anyshard::speculation

#endif  // ANYSHARD_COORDINATOR_SPECULATION_STEP_COSTS_H_
