#include "checks/report/coverage.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>

#include "src/site_map.h"
#include "src/text.h"

namespace gradaudit {
namespace {

constexpr std::size_t kNamesShown = 4;

template <typename Sites>
std::vector<std::string> describe_all(const Sites& sites) {
  std::vector<std::string> texts;
  texts.reserve(sites.size());
  for (const Site& site : sites) texts.push_back(describe(site));
  texts.erase(std::unique(texts.begin(), texts.end()), texts.end());
  return texts;
}

// Whether a fault could have changed it: NaNs stay NaNs whatever goes wrong.
bool is_telling(const Record& record) {
  const auto scalars = element_count(record.shape) * info(record.dtype).scalars;
  return record.fingerprint.nans < static_cast<std::uint64_t>(scalars);
}

bool is_all_nan(const Record& record) {
  return record.fingerprint.nans > 0 && !is_telling(record);
}

int total_replays(const Trace& trace) {
  return std::reduce(trace.facts.replays.begin(), trace.facts.replays.end());
}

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

void check_graphs(const Config& config, const Trace& reference, const Trace& candidate,
                  int compiled_graphs, std::vector<Obstacle>& obstacles) {
  if (candidate.facts.backend == "eager" || reference.steps.empty()) return;
  if (config.check == Config::Check::Accumulation && !candidate.facts.captures) return;
  const std::vector<int>& replays = candidate.facts.replays;
  const bool compiled = compiled_graphs > 0;
  const bool replayed = std::ranges::any_of(replays, [](int count) { return count >= 2; });
  // A script has no `run` to ask.
  const auto add = [&](std::string message, std::string fix) {
    if (candidate.facts.is_script) {
      fix =
          "let the train script capture or compile, and name one that does not as the reference; "
          "backend: compile compiles its model, and backend: eager compares any two scripts";
    }
    obstacles.push_back({std::move(message), std::move(fix)});
  };
  if (total_replays(reference) > 0) {
    add("the reference run replayed a CUDA graph, so it is not eager",
        "capture only when run.is_reference is false");
  } else if (reference.facts.compilation.graphs >= candidate.facts.compilation.graphs && compiled &&
             replays.empty()) {
    add("the reference run was compiled too, so it is not eager",
        "compile only when run.is_reference is false, or use run.capture");
  } else if (candidate.facts.has_compile_backend()) {
    if (compiled) return;
    add("no compiled code ran",
        "pass the step or the model to run.capture and call it; see that nothing "
        "disables torch.compile");
  } else if (const bool own_compile = compiled && replays.empty() && !candidate.facts.captures;
             !replayed && !own_compile) {
    add(replays.empty() ? "nothing was captured, so no graph was replayed"
                        : "no graph was replayed twice in the compared steps",
        concat("pass the step to run.capture and call it at least ", config.warmup + 2,
               " times inside run.step(), or lower warmup; backend: eager compares two loops"));
  }
}

}  // namespace

Coverage measure_coverage(const Trace& reference, const Trace& candidate,
                          const Comparison& comparison) {
  Coverage coverage;
  coverage.steps = comparison.steps;
  coverage.replays = total_replays(candidate);
  coverage.not_checked = candidate.facts.limits;
  SiteMap<bool> sites;
  std::set<Site> all_nan;
  std::set<Site> drowned;
  for (const Outcome& outcome : comparison.outcomes) {
    if (!outcome.whole()) continue;
    sites.get(outcome.site(), [] { return true; });
    ++coverage.tensors;
    if (!outcome.bitwise && outcome.limit >= 1) drowned.insert(outcome.site());
    if (!outcome.faulty() && is_all_nan(*outcome.reference)) all_nan.insert(outcome.site());
  }
  coverage.sites = sites.size();
  coverage.one_sided.assign(comparison.one_sided.begin(), comparison.one_sided.end());

  const auto add = [&coverage](const std::string& what, const std::vector<std::string>& names) {
    if (!names.empty()) coverage.not_checked.push_back(what + ": " + list_some(names, kNamesShown));
  };
  std::map<std::string, std::set<Site>> unreadable;
  for (const Trace* trace : {&reference, &candidate}) {
    for (const auto& [site, what] : trace->unreadable) unreadable[what].insert(site);
  }
  for (const auto& [what, some] : unreadable) add("probes cannot read " + what, describe_all(some));
  add("seen in one run only, or more often there", describe_all(comparison.one_sided));
  add("inputs that differ while their module's outputs agree",
      describe_all(comparison.harmless_inputs));
  add("as noisy as they are large in some step", describe_all(drowned));
  add("all NaN in both runs in some step", describe_all(all_nan));
  const auto reads_pinned = [](const Op& op) {
    return op.graph != kNoGraph && !op.escaped && !op.is_view &&
           std::ranges::any_of(op.inputs,
                               [](const Use& use) { return use.on_host && !use.shape.empty(); });
  };
  if (std::ranges::any_of(candidate.tape.ops, reads_pinned)) {
    coverage.not_checked.emplace_back(
        "a graph reads pinned memory; the audit waits for the device between steps, so it sees a "
        "rewrite that comes too early only within one step");
  }
  if (candidate.facts.watched_late) {
    coverage.not_checked.emplace_back(
        "run.watch came after a capture, and that graph has no probes for what it added");
  }
  return coverage;
}

double measure_sensitivity(const Comparison& comparison) {
  if (comparison.bitwise()) return 0;
  std::vector<double> of_gradients;
  std::vector<double> of_values;
  std::vector<double> of_others;
  for (const Outcome& outcome : comparison.outcomes) {
    if (!outcome.whole() || outcome.reference->fingerprint.norm == 0) continue;
    const Kind kind = outcome.site().kind;
    auto& limits = kind == Kind::Value ? of_values : of_others;
    (is_gradient(kind) ? of_gradients : limits).push_back(outcome.limit);
  }
  for (std::vector<double>* limits : {&of_gradients, &of_values, &of_others}) {
    if (limits->empty()) continue;
    const auto middle = limits->begin() + (std::ssize(*limits) - 1) / 2;
    std::ranges::nth_element(*limits, middle);
    return std::min(*middle, std::numeric_limits<double>::max());
  }
  return 0;
}

std::vector<Obstacle> find_obstacles(const Config& config, const Trace& reference,
                                     const Trace& candidate, const Comparison& comparison,
                                     const Report& report) {
  const double sensitivity = report.sensitivity;
  std::vector<Obstacle> obstacles;
  check_steps(config, reference, candidate, obstacles);
  check_sites(reference, candidate, comparison, obstacles);
  check_graphs(config, reference, candidate, report.coverage.compilation.graphs, obstacles);
  if (sensitivity >= 1) {
    obstacles.push_back(
        {concat("the sensitivity is ", scientific(sensitivity),
                ": even a doubled gradient could pass"),
         "tighten the tolerance; under auto, compare fewer steps, and seed all that is random"});
  }
  return obstacles;
}

}  // namespace gradaudit
