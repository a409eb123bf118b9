// Whether the steps did enough that is watched for a pass to mean something.
#include <algorithm>
#include <map>

#include "checks/checks.h"
#include "checks/report/coverage.h"
#include "src/text.h"

namespace gradaudit {
namespace {

void check_steps(const Config& config, const Trace& reference, const Trace& candidate,
                 std::vector<Obstacle>& obstacles) {
  if (reference.steps.empty()) {
    obstacles.push_back(
        config.first_step > 0
            ? Obstacle{concat("no step ran from step ", config.first_step, " on"),
                       "lower steps.from, or let the loop run longer"}
            : Obstacle{"no step ran",
                       reference.facts.is_script
                           ? "a script's step ends with an optimizer's update; let it make some"
                           : "put each iteration of the loop in `with run.step():`"});
  } else if (!std::ranges::equal(reference.steps, candidate.steps, {}, &Step::index,
                                 &Step::index)) {
    obstacles.push_back({concat("the runs finished different steps: the reference ",
                                counted(reference.steps.size(), "step"), " and the candidate ",
                                candidate.steps.size()),
                         "make both run the same steps, with any warm-up outside run.step()"});
  }
}

void check_sites(const Trace& reference, const Trace& candidate, const Comparison& comparison,
                 std::vector<Obstacle>& obstacles) {
  if (reference.facts.is_script && reference.steps.empty()) return;
  if (!reference.facts.watched || !candidate.facts.watched) {
    obstacles.push_back({"nothing was watched",
                         "call run.watch(model, optimizer) in both runs, before any capture"});
    return;
  }
  if (comparison.steps == 0) return;
  const auto& outcomes = comparison.outcomes;
  if (std::ranges::all_of(outcomes, &Outcome::before_step)) {
    obstacles.push_back({"no tensor was seen in both runs",
                         "watch the same names in both runs, and check the probe rules"});
    return;
  }
  // State that no step changes would be equal whatever the steps computed.
  std::map<std::string_view, std::uint64_t> first_state;
  bool any_work = false;
  bool any_gradient = false;
  bool any_telling_gradient = false;
  for (const Outcome& outcome : outcomes) {
    const Record& record = outcome.either();
    const std::uint64_t hash = record.fingerprint.hash;
    if (record.site.kind == Kind::State && !any_work) {
      const bool moved = first_state.emplace(record.site.name, hash).first->second != hash;
      any_work |= moved && is_telling(record);
    } else if (!any_work) {
      // A captured function's result is seen even if the wrong model is watched.
      const bool is_result = reference.facts.results.contains(std::string(base_name(record.site)));
      any_work |= record.site.kind != Kind::Input && !is_result && is_telling(record);
    }
    any_gradient |= is_gradient(record.site.kind);
    any_telling_gradient |= is_parameter_gradient(record.site.kind) && is_telling(record);
    any_telling_gradient |= record.site.kind == Kind::Grad && is_telling(record) &&
                            !record.shape.empty();  // A loss's own gradient is always 1.
  }
  if (any_gradient && !any_telling_gradient) {
    obstacles.push_back({"every compared gradient is all NaN in both runs",
                         "make the eager loop compute finite gradients first"});
  } else if (!any_work) {
    obstacles.push_back({"nothing that is watched ran, changed or stayed free of NaN in the steps",
                         "watch the modules that the steps run, and run them inside run.step()"});
  }
}

}  // namespace

void check_activity(Audit& audit) {
  const Baseline& baseline = audit.baseline();
  const Trace& reference = *baseline.reference;
  const Trace& candidate = *baseline.probed.trace;
  std::vector<Obstacle>& obstacles = audit.casebook.obstacles;
  if (const std::uint64_t lost = baseline.lost()) {
    obstacles.push_back({concat("records were lost: the probe log had no room for ", lost),
                         "probe fewer sites, or put less work in one step",
                         Obstacle::Sort::Comparison});
  }
  check_steps(audit.config, reference, candidate, obstacles);
  check_sites(reference, candidate, baseline.probed.comparison, obstacles);
  if (const double sensitivity = baseline.sensitivity(); sensitivity >= 1) {
    obstacles.push_back(
        {concat("the sensitivity is ", scientific(sensitivity),
                ": even a doubled gradient could pass"),
         "tighten the tolerance; under auto, compare fewer steps, and seed all that is random"});
  }
}

}  // namespace gradaudit
