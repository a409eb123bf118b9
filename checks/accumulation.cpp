// Whether each update gets its micro-batches once each. docs/accumulation.md gives the method.
#include <algorithm>
#include <set>

#include "checks/accumulation/batches.h"
#include "checks/accumulation/draws.h"
#include "checks/accumulation/reduction.h"
#include "checks/accumulation/sums.h"
#include "checks/checks.h"
#include "checks/compare/pooling.h"
#include "src/text.h"

namespace gradaudit {
namespace {

using Names = std::set<std::string>;

std::vector<Window> without(const Names& names, std::vector<Window> windows) {
  std::erase_if(windows, [&names](const Window& window) { return names.contains(window.name); });
  return windows;
}

class Accumulation {
 public:
  explicit Accumulation(Audit& audit)
      : audit_(audit), baseline_(audit.baseline()), root_(first_root(baseline_)) {}

  void run() {
    const Trace& candidate = *baseline_.probed.trace;
    const bool has_other_reference = audit_.loops.has_other_reference;
    bool accumulates = has_other_reference && candidate.facts.hides_micro_batches;
    for (const Step& step : candidate.steps) {
      const std::vector<Window> windows = find_windows(candidate, step);
      const Step* whole =
          has_other_reference ? baseline_.reference->find_step(step.index) : nullptr;
      if (finds_fault(step, windows, whole)) return;
      const auto has_several = [](const Window& window) { return window.batches.size() > 1; };
      // A loop may add up losses, or gradients that it holds itself. Their result is compared.
      accumulates = accumulates || std::ranges::any_of(windows, has_several) ||
                    (whole != nullptr && is_split(*whole, step));
    }
    if (accumulates) return;
    audit_.casebook.obstacles.push_back(
        {"no step was seen to add two finite micro-batches into one update",
         "put all micro-batches of an update in one run.step(), and keep the kinds "
         "param_grad, accumulated_grad and final_grad probed",
         Obstacle::Sort::Subject});
  }

 private:
  // Sums need no reference, so they are checked in every step, whatever was allowed before.
  bool finds_fault(const Step& step, const std::vector<Window>& windows, const Step* whole) {
    const bool is_comparable = whole != nullptr && agree_before(step.index);
    std::vector<Window> wholes;
    if (is_comparable) {
      wholes = find_windows(*baseline_.reference, *whole);
      summed_otherwise_ = summed_otherwise(windows, wholes);
    }
    Names broken = summed_otherwise_;
    if (finds_broken_sum(without(broken, windows), step.index, broken)) return true;
    if (!is_comparable || !baseline_.pairing.whole_batch) return false;
    return finds_wrong_weights(PooledWindows(windows, *baseline_.probed.trace, step.index),
                               PooledWindows(wholes, *baseline_.reference, step.index), step,
                               broken);
  }

  // Asks for noise runs only once the answer depends on them.
  bool agree_before(int step) {
    const auto agree = [&] {
      return !root_ || (root_->outcome->step >= step && !root_->outcome->before_step);
    };
    if (!agree()) root_ = audit_.first_difference();
    return agree();
  }

  // An allowed break counts as a sum from then on, and its parameter joins `broken`.
  bool finds_broken_sum(std::vector<Window> windows, int step, Names& broken) {
    while (std::optional<BrokenSum> found = check_sums(windows, step)) {
      if (!is_allowed(audit_.config, found->finding)) {
        file(with_line(std::move(*found), audit_.explainer()));
        return true;
      }
      for (Window& window : windows) {
        for (MicroBatch& batch : window.batches) {
          const Cause cause = cause_of(batch.link);
          if (batch.link == Link::Adds || cause != found->finding.cause) continue;
          if (!allows(audit_.config, cause, window.name)) continue;
          batch.link = Link::Adds;
          broken.insert(window.name);
        }
      }
      if (is_news(found->finding)) file(with_line(std::move(*found), audit_.explainer()));
    }
    return false;
  }

  // After an allowed finding, it fits again without the parameters that the allowance covers.
  bool finds_wrong_weights(const PooledWindows& parts, const PooledWindows& wholes,
                           const Step& step, const Names& broken) {
    std::vector<Window> windows = without(broken, parts.windows());
    const Step& whole = *baseline_.reference->find_step(step.index);
    const bool same_forward = outputs_agree(whole, step);
    const bool mixes = !same_forward && mixing_module(audit_.config, whole, step,
                                                      baseline_.reference->facts.batch_norms);
    while (auto finding =
               mixes ? check_size(windows, wholes.windows(), step.index)
                     : check_weights(windows, wholes.windows(), step.index, coarsest_eps(step))) {
      // Random draws can bring about any weights.
      if (!same_forward && draw_differently(baseline_, step.index, audit_.explainer()))
        return false;
      if (parts.ranks() > 1) {
        finding->details.push_back({"ranks", concat("these are the micro-batches of ",
                                                    parts.ranks(), " ranks, rank by rank")});
      }
      file(*finding);
      if (!finding->cause || !is_allowed(audit_.config, *finding)) return true;
      std::erase_if(windows, [this, cause = *finding->cause](const Window& window) {
        return allows(audit_.config, cause, window.name);
      });
    }
    return false;
  }

  // An allowed break comes again in every step, and its line would take a run each time.
  [[nodiscard]] bool is_news(const Finding& finding) const {
    return std::ranges::none_of(audit_.casebook.findings, [&finding](const Finding& filed) {
      return filed.cause == finding.cause && filed.site == finding.site;
    });
  }

  void file(Finding finding) {
    finding.place = {baseline_.pairing.whole_batch ? Place::Part::WholeBatch : Place::Part::Sums};
    finding.summary =
        concat("the micro-batches of step ", finding.step.value_or(0), " do not add up");
    audit_.file(std::move(finding));
  }

  Audit& audit_;
  const Baseline& baseline_;
  std::optional<Root> root_;
  Names summed_otherwise_;  // As of the last step that both runs began alike.
};

}  // namespace

void check_accumulation(Audit& audit) {
  if (audit.baseline().lost() == 0) Accumulation(audit).run();
}

}  // namespace gradaudit
