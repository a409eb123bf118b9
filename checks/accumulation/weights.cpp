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
                             "'s backward writes, as a graph's is, so that is added to itself");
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

// What happens to the candidate's sum after the last micro-batch, over what happens to the whole's.
double late_scale(const Window& window, const Window& whole) {
  const auto gain = [](const Window& one) {
    return one.final->fingerprint.norm / one.batches.back().sum->fingerprint.norm;
  };
  return window.final != nullptr && whole.final != nullptr ? gain(window) / gain(whole) : NAN;
}

void name_weights(const std::vector<double>& weights, bool even, Finding& finding) {
  if (even) {
    finding.cause = Cause::GradScaled;
    finding.message = concat("the gradient of ", weights.size(), " micro-batches is ",
                             weight_text(median(weights)), " times the whole batch's");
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

std::optional<Finding> check_weights(const std::vector<Window>& windows,
                                     const std::vector<Window>& whole, int step, double rounding) {
  std::size_t count = 0;
  for (const Window& window : windows) count = std::max(count, window.batches.size());
  std::vector<Equation> equations;
  std::vector<double> scales;
  std::string name;
  for (const Window& window : windows) {
    const auto other = std::ranges::find(whole, window.name, &Window::name);
    const bool is_only = std::ranges::count(windows, window.name, &Window::name) == 1;
    if (other == whole.end() || window.batches.size() != count || !is_only) continue;
    const double scale = late_scale(window, *other);
    if (!std::isfinite(scale) || other->batches.back().sum->shape != window.batches[0].sum->shape)
      continue;
    if (name.empty()) name = window.name;
    equations.push_back(equation_of(other->batches.back().sum, window));
    scales.push_back(scale);
  }
  // The fit gives the weights that would be right; the candidate's are their inverses.
  Fit fit = fit_weights(equations, std::vector<double>(count, 1));
  if (fit.residual > kLargestResidual) return std::nullopt;
  const double scale = median(scales);
  const double slack = std::max({kSmallestFault, rounding, fit.residual});
  const auto departs = [&](double from) {
    for (std::size_t i = 0; i < count; ++i) {
      const double limit = std::max(kStandardErrors * fit.errors[i], slack * std::fabs(from));
      if (std::fabs(fit.weights[i] - from) > limit) return true;
    }
    return false;
  };
  if (!departs(scale)) return std::nullopt;
  const bool even = !departs(median(fit.weights));
  for (std::size_t i = 0; i < count; ++i) {
    const double weight = scale / fit.weights[i];
    fit.errors[i] *= std::fabs(weight / fit.weights[i]);
    fit.weights[i] = weight;
  }
  Finding finding{.step = step, .site = Site{name, Kind::FinalGrad}};
  name_weights(fit.weights, even, finding);
  add_equation(name, fit, count, finding);
  return finding;
}

std::optional<Finding> check_size(const std::vector<Window>& windows,
                                  const std::vector<Window>& whole, int step) {
  constexpr double kLeastCosine = 0.5;
  constexpr double kLeastFactor = 1.8;
  std::vector<double> factors;
  const Window* first = nullptr;
  for (const Window& window : windows) {
    const auto other = std::ranges::find(whole, window.name, &Window::name);
    if (other == whole.end() || window.final == nullptr || other->final == nullptr) continue;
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
  name_weights(std::vector(first->batches.size(), factor), true, finding);
  return finding;
}

}  // namespace gradaudit
