#include "checks/accumulation/weights.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <numeric>

#include "checks/accumulation/fit.h"
#include "src/median.h"
#include "src/text.h"

namespace gradaudit {
namespace {

constexpr std::size_t kTermsShown = 6;
constexpr double kStandardErrors = 8;
constexpr double kSmallestFault = 1e-4;
// With more than this unexplained, the micro-batches do not make up the batch at any weights.
constexpr double kLargestResidual = 0.2;

Equation equation_of(const Record* target, const Window& window) {
  Equation equation{target};
  for (const MicroBatch& batch : window.batches) equation.terms.push_back(batch.contribution);
  return equation;
}

// With as many decimals as it takes to show that it is not 1.
std::string weight_text(double weight) {
  const double off = std::fabs(weight - 1);
  const int digits = off > 1e-5 && off < 0.1 ? (off < 0.01 ? 4 : 3) : 2;
  return concat(std::fixed, std::setprecision(digits), std::fabs(weight) < 0.005 ? 0.0 : weight);
}

// Terms of `fit` beyond `count` stand for the previous step's gradient.
void add_equation(const std::string& name, const Fit& fit, std::size_t count, Finding& finding) {
  std::vector<std::string> terms;
  for (std::size_t i = 0; i < count; ++i) {
    finding.evidence["weights"].push_back(number(fit.weights[i]));
    finding.evidence["weight_errors"].push_back(number(fit.errors[i]));
    finding.evidence["ambiguous"].push_back(static_cast<bool>(fit.ambiguous[i]));
    if (i < kTermsShown - 1 || i + 1 == count) {
      terms.push_back(concat(weight_text(fit.weights[i]), fit.ambiguous[i] ? " (ambiguous)" : "",
                             " x micro-batch ", i));
    } else if (i == kTermsShown - 1) {
      terms.emplace_back("...");
    }
  }
  if (fit.weights.size() > count) {
    finding.evidence["previous_weight"] = number(fit.weights.back());
    terms.push_back(weight_text(fit.weights.back()) + " x the previous step's gradient");
  }
  finding.details.push_back(
      {"sum", concat(name, ".grad = ", join(terms, " + "), "; each micro-batch should have 1")});
}

void name_break(const MicroBatch& batch, int index, Finding& finding) {
  const bool in_graph = batch.sum->graph != 0;
  finding.cause = cause_of(batch.link);
  if (batch.link == Link::Doubles) {
    finding.message = concat(".grad is the very memory that micro-batch ", index,
                             "'s backward writes, so that is added to itself");
    finding.fix =
        "give each parameter a .grad of its own before the first backward, as with p.grad = "
        "torch.zeros_like(p), and clear it with zero_grad(set_to_none=False)";
  } else if (batch.link == Link::CarriesOver) {
    finding.message = "an earlier gradient is still in .grad at the first micro-batch";
    finding.fix = "call zero_grad once for each update, before its first micro-batch";
  } else if (batch.link == Link::Replaces) {
    finding.message = concat("micro-batch ", index, " replaces what earlier ones added to .grad");
    finding.fix = in_graph ? "capture with .grad present, so that the graph adds to it, and clear "
                             "it outside with zero_grad(set_to_none=False)"
                           : "clear or assign .grad only before the first micro-batch";
  } else {
    finding.message = concat(".grad was changed between micro-batches ", index - 1, " and ", index);
    finding.fix = "clip, scale and unscale once, after the last micro-batch";
  }
}

// What happens to a sum after the last micro-batch.
double gain(const Window& window) {
  if (window.final == nullptr) return NAN;
  return window.final->fingerprint.norm / window.batches.back().sum->fingerprint.norm;
}

// The whole batch's gradient as a sum of the contributions.
struct Weighing {
  std::string name;       // Of the first parameter.
  Fit fit;                // The weights that would be right; the candidate's are their inverses.
  double scale = 1;       // The candidate's gain over the whole batch's,
  double whole_gain = 1;  // and that itself.

  [[nodiscard]] double limit(double error, double weight, double rounding) const {
    const double slack = std::max({kSmallestFault, rounding, fit.residual});
    return std::max(kStandardErrors * error, slack * std::fabs(weight));
  }

  [[nodiscard]] bool one_departs(double from, double rounding) const {
    for (std::size_t i = 0; i < fit.weights.size(); ++i) {
      if (std::fabs(fit.weights[i] - from) > limit(fit.errors[i], from, rounding)) return true;
    }
    return false;
  }

  [[nodiscard]] bool departs(double from, double rounding) const {
    return one_departs(from, rounding) ||
           std::fabs(fit.multiple - from) > limit(fit.error_alone, from, rounding);
  }
};

std::optional<Weighing> weigh(const std::vector<Window>& windows,
                              const std::vector<Window>& whole) {
  std::size_t count = 0;
  for (const Window& window : windows) count = std::max(count, window.batches.size());
  std::vector<Equation> equations;
  std::vector<double> scales;
  std::vector<double> gains;
  std::string name;
  for (const Window& window : windows) {
    const Window* other = counterpart(window, whole);
    if (other == nullptr || window.batches.size() != count) continue;
    const double scale = gain(window) / gain(*other);
    if (!std::isfinite(scale) || other->batches.back().sum->shape != window.batches[0].sum->shape)
      continue;
    if (name.empty()) name = window.name;
    equations.push_back(equation_of(other->batches.back().sum, window));
    scales.push_back(scale);
    gains.push_back(gain(*other));
  }
  Fit fit = fit_weights(equations, std::vector<double>(count, 1));
  if (fit.residual > kLargestResidual) return std::nullopt;
  return Weighing{name, std::move(fit), median(scales), median(gains)};
}

// Without `to`, from the weights of a correct loop.
Shift shift_between(const Weighing& from, const Weighing* to) {
  const auto share = [](const Weighing& found, double weight) { return weight / found.scale; };
  const double common = to != nullptr ? share(*to, to->fit.multiple) : 1;
  Shift shift{.common = std::fabs(common - share(from, from.fit.multiple))};
  const std::vector<double>& weights = from.fit.weights;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const double gap =
        (to != nullptr ? share(*to, to->fit.weights[i]) : 1) - share(from, weights[i]);
    shift.largest = std::max(shift.largest, std::fabs(gap));
    shift.typical = std::hypot(shift.typical, gap / std::sqrt(weights.size()));
  }
  return shift;
}

// `factor` is that of all together.
void name_weights(const std::vector<double>& weights, bool even, double factor, Finding& finding) {
  if (even) {
    finding.cause = Cause::GradScaled;
    finding.message = concat("the gradient of ", weights.size(),
                             weights.size() == 1 ? " micro-batch" : " micro-batches", " is ",
                             std::fabs(factor) < 0.05 ? scientific(factor) : weight_text(factor),
                             " times the whole batch's");
    finding.evidence["factor"] = number(factor);
    finding.fix =
        "divide each loss once, by the number of micro-batches that this update really has";
  } else {
    const auto [least, most] = std::ranges::minmax(weights);
    finding.cause = Cause::MicroBatchWeights;
    finding.message = concat("micro-batches count from ", weight_text(least), " to ",
                             weight_text(most), " times as much as in the whole batch");
    finding.fix =
        "sum each micro-batch's losses and divide by the whole batch's count of tokens or samples; "
        "a mean of means favours the small ones";
  }
}

// How many of the first backwards have no part in the whole batch's gradient, if the rest is right.
std::size_t count_strays(const Weighing& found, double rounding) {
  const Fit& fit = found.fit;
  const auto is_near = [&](std::size_t i, double weight) {
    return std::fabs(fit.weights[i] - weight) <= found.limit(fit.errors[i], found.scale, rounding);
  };
  std::size_t strays = 0;
  while (strays < fit.weights.size() && is_near(strays, 0) && !is_near(strays, found.scale))
    ++strays;
  for (std::size_t i = strays; i < fit.weights.size(); ++i) {
    if (!is_near(i, found.scale)) return 0;
  }
  return strays < fit.weights.size() ? strays : 0;
}

// A GradScaler's factor is one.
bool is_power_of_two(double factor) {
  const double octaves = std::log2(factor);
  return std::fabs(octaves - std::round(octaves)) <= 1e-5;
}

}  // namespace

Cause cause_of(Link link) {
  if (link == Link::Doubles) return Cause::OverwrittenBuffer;
  if (link == Link::CarriesOver) return Cause::GradNotZeroed;
  return link == Link::Replaces ? Cause::MicroBatchLost : Cause::GradModified;
}

std::optional<BrokenSum> check_sums(const std::vector<Window>& windows, int step) {
  const Window* first = nullptr;
  for (const Window& window : windows) {
    const int at = window.first_break();
    if (at >= 0 && (first == nullptr || at < first->first_break())) first = &window;
  }
  if (first == nullptr) return std::nullopt;
  const int index = first->first_break();
  const MicroBatch& batch = first->batches[index];
  const std::size_t count = first->batches.size();
  const bool carries = batch.link == Link::CarriesOver && first->left_over != nullptr;

  // Only parameters that break alike are pooled, or the others would hide them.
  std::vector<Equation> equations;
  for (const Window& window : windows) {
    if (!std::ranges::equal(window.batches, first->batches, {}, &MicroBatch::link,
                            &MicroBatch::link))
      continue;
    equations.push_back(equation_of(window.batches.back().sum, window));
    if (carries) equations.back().terms.push_back(window.left_over);
  }
  std::vector<double> expected(count, 1);
  if (carries) expected.push_back(0);

  Finding finding{.step = step, .site = batch.sum->site};
  finding.measure = concat(equations.size(), " of ", counted(windows.size(), "parameter"));
  name_break(batch, index, finding);
  add_equation(first->name, fit_weights(equations, expected), count, finding);
  return BrokenSum{std::move(finding), index};
}

std::optional<BrokenSum> check_cleared(const std::vector<Window>& windows, int step) {
  const auto loses = [](const Window& window) {
    return window.is_cleared && !window.batches.back().sum->fingerprint.is_zero();
  };
  const auto first = std::ranges::find_if(windows, loses);
  if (first == windows.end()) return std::nullopt;
  const std::size_t count = first->batches.size();
  return BrokenSum{
      {.cause = Cause::MicroBatchLost,
       .step = step,
       .site = Site{first->name, Kind::FinalGrad},
       .message = ".grad is cleared after the last micro-batch, before the optimizer has used it",
       .fix = "call zero_grad after the update, or before the first micro-batch",
       .evidence = {{"weights", std::vector<double>(count)},
                    {"weight_errors", std::vector<double>(count)},
                    {"ambiguous", std::vector<bool>(count)}},
       .measure = concat(std::ranges::count_if(windows, loses), " of ",
                         counted(windows.size(), "parameter"))},
      static_cast<int>(count)};
}

std::optional<Finding> check_weights(const std::vector<Window>& windows,
                                     const std::vector<Window>& whole, int step, double rounding) {
  std::optional<Weighing> found = weigh(windows, whole);
  if (!found || !found->departs(found->scale, rounding)) return std::nullopt;
  Fit& fit = found->fit;
  Finding finding{.step = step, .site = Site{found->name, Kind::FinalGrad}};
  if (const std::size_t strays = count_strays(*found, rounding)) {
    finding.cause = Cause::GradNotZeroed;
    finding.message =
        concat("the first ", strays, " of ", fit.weights.size(),
               " backwards are still in .grad, and the whole batch's gradient has only the rest");
    finding.fix = "call zero_grad before the pass that the update is meant to use";
    return finding;
  }
  const bool even = !found->one_departs(median(fit.weights), rounding);
  for (std::size_t i = 0; i < fit.weights.size(); ++i) {
    const double weight = found->scale / fit.weights[i];
    fit.errors[i] *= std::fabs(weight / fit.weights[i]);
    fit.weights[i] = weight;
  }
  name_weights(fit.weights, even, found->scale / fit.multiple, finding);
  add_equation(found->name, fit, fit.weights.size(), finding);
  return finding;
}

bool may_hide_factor(const std::vector<Window>& windows, const std::vector<Window>& whole,
                     double rounding) {
  const std::optional<Weighing> found = weigh(windows, whole);
  return found && found->departs(1, rounding) && !found->departs(found->scale, rounding) &&
         !is_power_of_two(found->whole_gain);
}

bool may_be_clipped(const std::vector<Window>& windows, const std::vector<Window>& whole) {
  const std::optional<Weighing> found = weigh(windows, whole);
  return found &&
         !(is_power_of_two(found->whole_gain) && is_power_of_two(found->scale * found->whole_gain));
}

Shift shift_of_weights(const std::vector<Window>& windows, const std::vector<Window>& whole,
                       const std::vector<Window>& other) {
  const std::optional<Weighing> usual = weigh(windows, whole);
  const std::optional<Weighing> moved = weigh(windows, other);
  if (!usual || !moved) return usual || moved ? Shift{INFINITY, INFINITY, INFINITY} : Shift{};
  return shift_between(*usual, &*moved);
}

Shift departure_of_weights(const std::vector<Window>& windows, const std::vector<Window>& whole) {
  const std::optional<Weighing> found = weigh(windows, whole);
  return found ? shift_between(*found, nullptr) : Shift{};
}

std::optional<double> resolution_of(const std::vector<Window>& windows,
                                    const std::vector<Window>& whole, double rounding) {
  const std::optional<Weighing> found = weigh(windows, whole);
  if (!found) return std::nullopt;
  return found->limit(found->fit.error_alone / std::fabs(found->scale), 1, rounding);
}

bool has_fit(const std::vector<Window>& windows, const std::vector<Window>& whole) {
  return weigh(windows, whole).has_value();
}

std::optional<Finding> check_size(const std::vector<Window>& windows,
                                  const std::vector<Window>& whole, int step) {
  constexpr double kLeastCosine = 0.5;
  constexpr double kLeastFactor = 1.8;
  std::vector<double> factors;
  const Window* first = nullptr;
  for (const Window& window : windows) {
    const Window* other = counterpart(window, whole);
    if (other == nullptr || window.final == nullptr || other->final == nullptr) continue;
    const Sketch got = window.final->fingerprint.whole_sketch();
    const Sketch expected = other->final->fingerprint.whole_sketch();
    const double along =
        std::inner_product(got.begin(), got.end(), expected.begin(), 0.0) / l2_norm(expected);
    if (!(along > kLeastCosine * l2_norm(got))) continue;
    factors.push_back(along / l2_norm(expected));
    if (first == nullptr) first = &window;
  }
  if (first == nullptr) return std::nullopt;
  // The parameter nearest the loss is the least changed by the mixing.
  const double factor = median(factors);
  const auto is_off = [](double one) { return one > kLeastFactor || one < 1 / kLeastFactor; };
  if (!is_off(factor) || !is_off(factors[0])) return std::nullopt;
  Finding finding{.step = step, .site = Site{first->name, Kind::FinalGrad}};
  name_weights(std::vector(first->batches.size(), factor), true, factor, finding);
  return finding;
}

}  // namespace gradaudit
