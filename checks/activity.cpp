// Whether the steps did enough that is watched for a pass to mean something.
#include <algorithm>
#include <map>

#include "checks/checks.h"
#include "checks/compare/steps.h"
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
                           ? "a script's step ends with an update of its model; let it make some"
                           : "put each iteration of the loop in `with run.step():`"});
  } else if (!std::ranges::equal(reference.steps, candidate.steps, {}, &Step::index,
                                 &Step::index)) {
    obstacles.push_back({concat("the runs finished different steps: the reference ",
                                counted(reference.steps.size(), "step"), " and the candidate ",
                                candidate.steps.size()),
                         "make both run the same steps, with any warm-up outside run.step()"});
  }
}

// The steps in which a fault of the candidate could show. A warm-up runs eagerly, and the first
// replay has the very numbers and buffers of its capture.
std::vector<const Step*> telling_steps(const Trace& reference, const Trace& candidate) {
  std::vector<const Step*> shared;
  std::vector<const Step*> replayed;
  const std::set<int>& replays = candidate.facts.replay_steps;
  for (const Step& step : reference.steps) {
    if (candidate.find_step(step.index) == nullptr) continue;
    shared.push_back(&step);
    if (replays.contains(step.index)) replayed.push_back(&step);
  }
  if (replayed.size() > 1 && replayed[0]->index == *replays.begin())
    replayed.erase(replayed.begin());
  // Compiled code runs before Inductor's graphs do.
  return replayed.empty() || candidate.facts.compilation.graphs_run > 0 ? shared : replayed;
}

// What the reference did in those steps, at the sites that both runs saw.
struct Activity {
  bool has_gradients = false;
  bool has_telling_gradient = false;
  bool has_work = false;
  bool has_counting = false;  // Single numbers changed, such as a scheduler's.
  bool overflows = false;
  bool makes_update = false;
};

Activity measure_activity(const Trace& reference, const std::vector<const Step*>& steps,
                          const Comparison& comparison) {
  Activity seen;
  std::map<int, std::set<std::string_view>> moved;
  for (const Step* step : steps) {
    moved[step->index] = moved_in(reference, *step);
    seen.overflows |= overflows(*step);
    seen.makes_update |= !makes_no_update(reference, *step);
  }
  for (const Outcome& outcome : comparison.outcomes) {
    const auto state = moved.find(outcome.step);
    if (outcome.before_step || !outcome.whole() || state == moved.end()) continue;
    const Record& record = *outcome.reference;
    const Site& site = record.site;
    // NaNs stay NaNs whatever goes wrong, and zeros stay zeros under any wrong factor.
    const bool is_telling = record.fingerprint.largest > 0;
    if (site.kind == Kind::State) {
      const bool counts = is_telling && state->second.contains(site.name);
      (record.shape.empty() ? seen.has_counting : seen.has_work) |= counts;
    } else if (site.kind != Kind::Input && !seen.has_work) {
      // A captured function's result is seen even if the wrong model is watched.
      seen.has_work = is_telling && !reference.facts.results.contains(std::string(base_name(site)));
    }
    if (!is_gradient(site.kind)) continue;
    seen.has_gradients = true;
    // A loss's own gradient is always 1.
    seen.has_telling_gradient |= is_telling && (site.kind != Kind::Grad || !record.shape.empty());
  }
  return seen;
}

std::optional<Obstacle> idle_steps(const Trace& reference, const Trace& candidate,
                                   const Comparison& comparison) {
  const std::vector<const Step*> steps = telling_steps(reference, candidate);
  const Activity seen = measure_activity(reference, steps, comparison);
  const std::string when =
      std::ssize(steps) < comparison.steps ? "the steps that replay a graph" : "the steps";
  if (seen.has_gradients && !seen.has_telling_gradient) {
    return Obstacle{
        concat("in ", when, ", every compared gradient is all NaN or all zeros in both runs"),
        "make the eager loop compute finite gradients first, from data that has labels"};
  }
  if (seen.overflows && !seen.makes_update) {
    return Obstacle{
        concat("in ", when, ", every update was skipped for an overflow"),
        "for this audit, lower the GradScaler's init_scale, or let the loop run longer"};
  }
  if (seen.has_work || (seen.has_counting && reference.facts.models.empty())) return std::nullopt;
  return Obstacle{
      "nothing that is watched ran, changed or stayed free of NaN in " + when,
      "watch the modules that the steps run, before any capture, and run them inside run.step()"};
}

// Each watched model that no probe saw run or change.
std::vector<std::string> idle_models(const Trace& reference) {
  std::map<std::string, std::set<std::string>> idle = reference.facts.models;
  const auto note = [&idle](std::string_view name) {
    std::erase_if(idle, [member = std::string(name)](const auto& model) {
      return model.second.contains(member);
    });
  };
  for (const Step& step : reference.steps) {
    for (const Record& record : step.records) {
      if (idle.empty()) return {};
      if (record.site.kind != Kind::State) note(base_name(record.site));
    }
    std::ranges::for_each(moved_in(reference, step), note);
  }
  std::vector<std::string> names;
  names.reserve(idle.size());
  for (const auto& [name, members] : idle) names.push_back(name);
  return names;
}

void check_sites(const Trace& reference, const Trace& candidate, const Comparison& comparison,
                 Casebook& casebook) {
  std::vector<Obstacle>& obstacles = casebook.obstacles;
  if (reference.facts.is_script && reference.steps.empty()) return;
  if (!reference.facts.watched || !candidate.facts.watched) {
    obstacles.push_back({"nothing was watched",
                         "call run.watch(model, optimizer) in both runs, before any capture"});
    return;
  }
  if (comparison.steps == 0) return;
  if (std::ranges::all_of(comparison.outcomes, &Outcome::before_step)) {
    obstacles.push_back({"no tensor was seen in both runs",
                         "watch the same names in both runs, and check the probe rules"});
  } else if (auto obstacle = idle_steps(reference, candidate, comparison)) {
    obstacles.push_back(std::move(*obstacle));
  } else if (auto names = idle_models(reference); !names.empty()) {
    casebook.gaps.push_back({"watched, but never seen to run or change", std::move(names)});
  }
}

// Those that the runs could not probe, or that the reference does not make on that line.
void check_writes(const Baseline& baseline, std::vector<Gap>& gaps) {
  std::set<std::string> unseen = baseline.probed.trace->tape.unwatched_writes;
  for (const Outcome& outcome : baseline.probed.comparison.outcomes) {
    if (unseen.empty()) return;
    if (outcome.whole()) unseen.erase(outcome.site().name);
  }
  if (!unseen.empty())
    gaps.push_back({"unwatched tensors that a graph writes", {unseen.begin(), unseen.end()}});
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
  if (const auto open =
          reference.facts.open_step ? reference.facts.open_step : candidate.facts.open_step) {
    obstacles.push_back(
        {concat("step ", *open, " never ended, so it was not compared"),
         "call run.end_step() for each run.begin_step(), and let no exception leave a step"});
  }
  check_sites(reference, candidate, baseline.probed.comparison, audit.casebook);
  if (const std::string& failure = baseline.probed.local_failure; !failure.empty()) {
    audit.casebook.gaps.push_back(
        {"some modules on their own: in a run for local judging, " + failure});
  }
  check_writes(baseline, audit.casebook.gaps);
}

}  // namespace gradaudit
