// Whether each update gets its micro-batches once each. docs/accumulation.md gives the method.
#include <algorithm>
#include <map>
#include <set>

#include "checks/accumulation/lines.h"
#include "checks/accumulation/other_sums.h"
#include "checks/accumulation/whole_batch.h"
#include "checks/checks.h"
#include "checks/compare/pooling.h"
#include "checks/compare/steps.h"
#include "checks/runs/inquiry.h"
#include "src/text.h"

namespace gradaudit {
namespace {

using Names = std::set<std::string>;

class Accumulation {
 public:
  explicit Accumulation(Audit& audit)
      : audit_(audit),
        baseline_(audit.baseline()),
        is_asked_(audit.config.has(Check::Accumulation)),
        root_(first_root(baseline_)),
        whole_batch_(audit.config, baseline_, audit.runs, audit.explainer()) {}

  void run() {
    const Trace& candidate = *baseline_.probed.trace;
    const bool has_other_reference =
        (audit_.loops.has_other_reference && !stands_alone(audit_.config)) ||
        baseline_.pairing.whole_batch;
    bool accumulates = has_other_reference && candidate.facts.hides_micro_batches;
    for (const Step& step : candidate.steps) {
      const std::vector<Window> windows = find_windows(candidate, step);
      const Step* whole =
          has_other_reference ? baseline_.reference->find_step(step.index) : nullptr;
      if (is_summed_elsewhere(windows, step, candidate.facts)) {
        note_sums_elsewhere(windows);
        accumulates = true;
        continue;
      }
      if (finds_fault(step, windows, whole)) return;
      const auto has_several = [](const Window& window) { return window.batches.size() > 1; };
      // A loop may add up losses, or gradients that it holds itself. Their result is compared.
      accumulates = accumulates || std::ranges::any_of(windows, has_several) ||
                    (whole != nullptr && is_split(*whole, step));
    }
    for (const auto& [reason, names] : unchecked_) {
      audit_.casebook.gaps.push_back({reason, {names.begin(), names.end()}});
    }
    if (!baseline_.pairing.whole_batch && (is_asked_ || accumulates)) {
      audit_.casebook.gaps.push_back(
          {"each micro-batch's weight, and so a missing division, without a reference that takes "
           "each batch whole"});
    }
    audit_.casebook.resolutions = whole_batch_.resolutions();
    if (const auto& obstacle = whole_batch_.obstacle())
      audit_.casebook.obstacles.push_back(*obstacle);
    if (accumulates || !is_asked_) return;
    audit_.casebook.obstacles.push_back(
        {"no step was seen to add two finite micro-batches into one update",
         "put all micro-batches of an update in one run.step(), and keep the kinds "
         "param_grad, accumulated_grad and final_grad probed",
         Obstacle::Sort::Subject});
  }

 private:
  // A whole batch shows whether they are right, in the tensors that the optimizer holds.
  void note_sums_elsewhere(const std::vector<Window>& windows) {
    Names& names = unchecked_["sums that are kept outside .grad, for an optimizer of copies"];
    if (names.empty() && is_asked_ && !baseline_.pairing.whole_batch) {
      audit_.casebook.obstacles.push_back(
          {"the optimizer updates copies of the weights, and .grad is emptied after each "
           "micro-batch, so no sum could be seen",
           "name a reference that takes each batch whole, or give grad_attribute",
           Obstacle::Sort::Subject});
    }
    for (const Window& window : windows) names.insert(window.name);
  }

  // Sums need no reference, so they are checked in every step, whatever was allowed before.
  bool finds_fault(const Step& step, const std::vector<Window>& windows, const Step* whole) {
    const bool is_comparable =
        whole != nullptr && !baseline_.other_data && agree_before(step.index);
    if (is_comparable)
      summed_otherwise_ = summed_otherwise(windows, find_windows(*baseline_.reference, *whole));
    Names broken = summed_otherwise_;
    for (const Window& window : windows) {
      if (!broken.contains(window.name) && excuses(window, whole != nullptr))
        broken.insert(window.name);
    }
    if (finds_broken_sum(without(broken, windows), step.index, broken)) return true;
    if (!overflows(step) && finds_cleared(windows, step.index, broken)) return true;
    if (!is_comparable || !baseline_.pairing.whole_batch) return false;
    for (Finding& finding : whole_batch_.wrong_weights(step, broken)) {
      const bool allowed = is_allowed(audit_.config, finding);
      if (!allowed || is_news(finding)) file(std::move(finding));
      if (!allowed) return true;
    }
    return false;
  }

  // Whether a broken sum has a form that loops use on purpose. Then it cannot be checked.
  bool excuses(const Window& window, bool has_reference) {
    const int at = window.first_break();
    if (at < 0) return false;
    const char* reason = nullptr;
    if (is_masked(window)) {
      reason = "sums that are masked after each micro-batch";
    } else if (!has_reference && is_running_mean(window)) {
      reason = "the weights of running means, which only a whole batch can show";
    } else if (baseline_.probed.trace->facts.has_comm_hook &&
               window.batches[at].link == Link::Other) {
      reason = "sums that DDP's communication hook changes";
    }
    if (reason != nullptr) unchecked_[reason].insert(window.name);
    return reason != nullptr;
  }

  // Asks for noise runs only once the answer depends on them.
  bool agree_before(int step) {
    const auto agree = [&] {
      return !root_ || (root_->outcome->step >= step && !root_->outcome->before_step);
    };
    if (!agree()) root_ = audit_.first_difference();
    return agree() && !baseline_.unrepeated;
  }

  // An allowed break counts as a sum from then on, and its parameter joins `broken`.
  bool finds_broken_sum(std::vector<Window> windows, int step, Names& broken) {
    while (std::optional<BrokenSum> found = check_sums(windows, step)) {
      if (!is_allowed(audit_.config, found->finding)) {
        file(std::move(*found));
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
      if (is_news(found->finding)) file(std::move(*found));
    }
    return false;
  }

  bool finds_cleared(std::vector<Window> windows, int step, Names& broken) {
    while (std::optional<BrokenSum> found = check_cleared(windows, step)) {
      const bool allowed = is_allowed(audit_.config, found->finding);
      if (!allowed || is_news(found->finding)) file(std::move(*found));
      if (!allowed) return true;
      for (Window& window : windows) {
        if (!window.is_cleared || !allows(audit_.config, Cause::MicroBatchLost, window.name))
          continue;
        window.is_cleared = false;
        broken.insert(window.name);
      }
    }
    return false;
  }

  // An allowed break comes again in every step, and its line would take a run each time.
  [[nodiscard]] bool is_news(const Finding& finding) const {
    return std::ranges::none_of(audit_.casebook.findings, [&finding](const Finding& filed) {
      return filed.cause == finding.cause && filed.site == finding.site;
    });
  }

  void file(BrokenSum broken) {
    broken.finding.source = line_of_break(broken, audit_.explainer());
    file(std::move(broken.finding));
  }

  void file(Finding finding) {
    const int index = finding.step.value_or(0);
    if (!finding.source) finding.source = line_of_backward(finding, audit_.explainer());
    const std::optional<Update>& update = baseline_.probed.trace->find_step(index)->update;
    if (!finding.source && update) finding.source = update->source;
    finding.place = {baseline_.pairing.whole_batch ? Place::Part::WholeBatch : Place::Part::Sums};
    finding.summary = concat("the micro-batches of step ", index, " do not add up");
    audit_.file(std::move(finding));
  }

  Audit& audit_;
  const Baseline& baseline_;
  const bool is_asked_;  // Or else `gradients` checks the sums, which a loop need not have.
  std::optional<Root> root_;
  WholeBatch whole_batch_;
  Names summed_otherwise_;                  // As of the last step that both runs began alike.
  std::map<std::string, Names> unchecked_;  // By reason.
};

}  // namespace

void check_accumulation(Audit& audit) {
  if (audit.baseline().lost() == 0) Accumulation(audit).run();
}

}  // namespace gradaudit
