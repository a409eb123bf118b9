#include "checks/compare/trials.h"

#include <algorithm>
#include <cmath>

namespace gradaudit {
namespace {

constexpr double kStandardErrors = 4.5;
constexpr double kWidestLimit = 0.4;  // Beyond it, a pole may lie between the points.

// Sums of trials, each turned so that the forward's change is positive.
struct Pool {
  double claimed = 0;
  double observed = 0;
  double size = 0;
  double distance = 0;  // Whichever way each is off.
  double noise = 0;
  double slack = 0;

  void add(const Trial& trial) {
    const double sign = std::copysign(1, trial.observed != 0 ? trial.observed : trial.claimed);
    claimed += sign * trial.claimed;
    observed += sign * trial.observed;
    size += std::max(std::fabs(trial.claimed), std::fabs(trial.observed));
    distance += std::fabs(trial.claimed - trial.observed);
    noise = std::hypot(noise, trial.noise);
    slack += trial.slack;
  }

  static Pool of(const Trial& trial) {
    Pool one;
    one.add(trial);
    return one;
  }

  [[nodiscard]] double error() const { return size > 0 ? (claimed - observed) / size : 0; }

  [[nodiscard]] double limit(double floor) const {
    const double blur = kStandardErrors * noise + slack;
    return blur > 0 ? floor + blur / size : floor;
  }

  [[nodiscard]] bool is_over(double floor) const { return std::fabs(error()) > limit(floor); }
};

template <typename Test>
Pool pool_of(std::span<const Trial> trials, const Test& is_wanted) {
  Pool pool;
  for (const Trial& trial : trials) {
    if (is_wanted(trial)) pool.add(trial);
  }
  return pool;
}

// The standard error of the pooled error, by how the trials scatter around it.
double scatter_of(std::span<const Trial> trials, const Pool& all) {
  double squares = 0;
  for (const Trial& trial : trials) {
    const Pool one = Pool::of(trial);
    squares += std::pow((one.error() - all.error()) * one.size / all.size, 2);
  }
  const auto count = static_cast<double>(trials.size());
  return std::sqrt(squares * count / (count - 1));
}

// What curvature and kinks bring about shrinks with the step, and a wrong backward does not.
bool stays_with_smaller_steps(std::span<const Trial> trials) {
  constexpr double kLeastShare = 0.65;
  const double most = std::ranges::max(trials, {}, &Trial::step).step;
  const Pool large = pool_of(trials, [most](const Trial& trial) { return trial.step == most; });
  const Pool small = pool_of(trials, [most](const Trial& trial) { return trial.step < most; });
  return small.size > 0 && small.distance / small.size >= kLeastShare * large.distance / large.size;
}

// An error that is unrelated to the true gradient has either sign, and is small in some trials by
// chance. So is one trial's measure of its noise, and here none counts as less than the usual.
bool is_mostly_over(std::span<const Trial> trials, const Pool& all, double floor) {
  const double usual = all.noise / std::sqrt(trials.size());
  const auto over = std::ranges::count_if(trials, [&](Trial trial) {
    trial.noise = std::max(trial.noise, usual);
    return Pool::of(trial).is_over(floor);
  });
  return over >= kConfirmingTrials && 8 * over >= 5 * std::ssize(trials);
}

}  // namespace

Weighed weigh_trials(std::span<const Trial> trials, double floor) {
  using Ruling = Weighed::Ruling;
  if (trials.empty()) return {.limit = INFINITY};
  const Pool all = pool_of(trials, [](const Trial&) { return true; });
  Weighed result{.error = all.error(),
                 .limit = all.limit(floor),
                 .factor = all.size > 0 ? all.claimed / all.observed : 1};
  const auto over = std::ranges::count_if(
      trials, [floor](const Trial& trial) { return Pool::of(trial).is_over(floor); });
  if (over == 0 && !all.is_over(floor)) return result;
  if (std::ssize(trials) < kConfirmingTrials) {
    result.ruling = Ruling::Doubtful;
    return result;
  }
  const double scatter = kStandardErrors * scatter_of(trials, all);
  const bool is_steady = all.is_over(floor) && std::fabs(all.error()) > scatter;
  if (over == std::ssize(trials) || is_steady || is_mostly_over(trials, all, floor)) {
    const bool is_telling = result.limit <= kWidestLimit && stays_with_smaller_steps(trials);
    result.ruling = is_telling ? Ruling::Wrong : Ruling::Erratic;
    if (!is_steady) result.error = all.distance / all.size;
  } else {
    result.limit = std::max(result.limit, floor + scatter);
    if (2 * over >= std::ssize(trials)) result.ruling = Ruling::Erratic;
  }
  return result;
}

}  // namespace gradaudit
