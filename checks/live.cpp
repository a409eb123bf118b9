#include "checks/live.h"

#include <algorithm>
#include <cmath>

#include "checks/compare/steps.h"
#include "src/text.h"

namespace gradaudit {
namespace {

class Live {
 public:
  Live(const Config& config, const Runner& runner, const History& history, KnownRounding& known)
      : history_(history),
        known_(known),
        audit_(config, [&](const RunPlan& plan) { return adjusted(runner(plan)); },
               {.has_other_reference = true}) {}

  Report run() {
    Casebook& casebook = audit_.casebook;
    if (first_root(audit_.baseline()) && history_.draws_otherwise()) {
      casebook.obstacles.push_back(
          {"the two steps draw other random numbers",
           "for compiled code, set torch._inductor.config.fallback_random before it is compiled"});
    } else {
      const bool is_known = is_known_rounding();
      run_checks(audit_);
      if (!is_known) remember();
    }
    reword_obstacles();
    for (Finding& finding : casebook.findings) {
      if (is_only_a_phase(finding) && !explain_by_addresses(finding)) explain_by_drifts(finding);
    }
    if (updates_ == true)
      casebook.gaps.push_back({"gradients, but for what the update made of them"});
    Report report = conclude(audit_);
    report.backend = "live";
    report.title = concat("eager vs live call ", audit_.config.first_step);
    return report;
  }

 private:
  bool is_known_rounding() {
    constexpr int kMostUses = 9;  // Rounding changes as a model learns.
    if (!first_root(audit_.baseline())) return true;
    return ++known_.uses <= kMostUses && audit_.accept_by(known_.limits);
  }

  void remember() {
    known_ = {};
    if (!audit_.casebook.findings.empty() || !audit_.casebook.obstacles.empty()) return;
    for (const Outcome& outcome : audit_.baseline().probed.comparison.outcomes) {
      const std::optional<Tolerance> tolerance = select(audit_.config, outcome.site());
      if (outcome.before_step || !std::isfinite(outcome.limit) || !tolerance ||
          tolerance->mode != Tolerance::Mode::Auto) {
        continue;
      }
      double& least = known_.limits.try_emplace(outcome.site(), outcome.limit).first->second;
      least = std::min(least, outcome.limit);
    }
  }

  // Gradients that no update has used are a step's work, and no leftovers.
  std::optional<Trace> adjusted(std::optional<Trace> trace) {
    if (!trace || trace->steps.empty()) return trace;
    if (!updates_) {
      const Step& step = trace->steps[0];
      updates_ =
          !trace->facts.optimized.empty() && (!makes_no_update(*trace, step) || overflows(step));
    }
    if (!*updates_) trace->facts.optimized.clear();
    return trace;
  }

  // An audit's advice speaks of a loop that starts anew.
  void reword_obstacles() {
    std::vector<Obstacle>& obstacles = audit_.casebook.obstacles;
    for (Obstacle& obstacle : obstacles) {
      if (obstacle.fix.find("run.") != std::string::npos)
        obstacle.fix = "watch the model and the optimizer that the step trains";
    }
    if (const std::optional<Unrepeated>& unrepeated = audit_.baseline().unrepeated) {
      history_.note_leak();
      obstacles = {{concat("from the saved state, a second run of the reference gives another ",
                           describe(unrepeated->site)),
                    "move what cannot be put back, such as an iterator, out of the step"}};
    }
  }

  // Eager changes such a tensor, and the live step changes whatever lies where it was.
  bool explain_by_addresses(Finding& finding) {
    const Baseline& baseline = audit_.baseline();
    const Trace& live = *baseline.probed.trace;
    const std::set<std::string_view> changed = moved_in(live, live.steps.at(0));
    const std::set<std::string> moved = history_.moved();
    for (const Outcome& outcome : baseline.probed.comparison.outcomes) {
      const Site& site = outcome.site();
      if (!outcome.faulty() || site.kind != Kind::State || changed.contains(site.name) ||
          !moved.contains(site.name)) {
        continue;
      }
      finding.cause = Cause::ReboundTensor;
      finding.message =
          concat(site.name,
                 " has other memory than in the first calls, and the live step leaves it as it is");
      finding.fix = "copy new values into the old tensor, or capture again";
      finding.evidence["tensor"] = site.name;
      return true;
    }
    return false;
  }

  void explain_by_drifts(Finding& finding) {
    constexpr std::size_t kMostTried = 16;
    const Baseline& baseline = audit_.baseline();
    std::vector<std::string> names;
    for (const Drift& drift : history_.drifts()) {
      if (std::ranges::count(names, drift.name) == 0) names.push_back(drift.name);
      if (!drift.rewound || ++tried_ > kMostTried) continue;
      const std::optional<Trace> rewound = adjusted(drift.rewound());
      if (!rewound || rewound->facts.failure ||
          compare(audit_.config, *rewound, *baseline.probed.trace, baseline.noise, baseline.pairing)
                  .first_fault() != nullptr) {
        continue;
      }
      finding.cause = drift.is_switch ? Cause::FrozenBranch : Cause::FrozenScalar;
      finding.message = concat("the live step still has ", drift.name, "=", drift.then,
                               "; it is now ", drift.now);
      finding.fix = drift.is_switch ? "capture a graph for each of its values"
                                    : "keep that number in a device tensor, and change it in place";
      finding.evidence.update(
          {{"argument", drift.name}, {"captured", drift.then}, {"eager", drift.now}});
      return;
    }
    if (!names.empty())
      finding.details.push_back({"moved", "since the first calls: " + list_some(names)});
  }

  const History& history_;
  KnownRounding& known_;
  std::optional<bool> updates_;  // Whether the first reference run makes or skips an update.
  std::size_t tried_ = 0;
  Audit audit_;
};

}  // namespace

Report audit_live(const Config& config, const Runner& runner, const History& history,
                  KnownRounding& known) {
  return Live(config, runner, history, known).run();
}

}  // namespace gradaudit
