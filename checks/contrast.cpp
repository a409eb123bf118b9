// Whether anything set the candidate apart from its reference in the compared steps. Two runs of
// the same code agree whatever is wrong with it.
#include <algorithm>
#include <set>

#include "checks/checks.h"
#include "checks/runs/inquiry.h"
#include "src/text.h"

namespace gradaudit {
namespace {

// The first replay has the very numbers and buffers of its capture.
constexpr int kFewestReplays = 2;

std::string calls_needed(const Config& config) {
  return concat("at least ", std::int64_t{config.warmup} + kFewestReplays,
                " times inside run.step(), or lower warmup");
}

void check_two_loops(Audit& audit, const Facts& reference, const Trace& candidate) {
  if (audit.loops.may_differ(reference) || audit.loops.may_differ(candidate.facts)) return;
  const std::string reason =
      "nothing sets the two runs apart: both are the same loop, and backend: eager captures "
      "nothing";
  // Ranks are held against each other too, which takes no reference.
  if (candidate.ranks.size() > 1 && !candidate.facts.replicas.empty()) {
    audit.casebook.gaps.push_back({"all but the ranks' agreement, since " + reason});
    return;
  }
  audit.casebook.obstacles.push_back(
      {reason,
       candidate.facts.is_script
           ? "name another script or other arguments as the reference, or leave out the backend"
           : "leave out the backend, name another loop as the reference, or branch on "
             "run.is_reference"});
}

std::optional<Obstacle> idle_backend(const Config& config, const Facts& reference,
                                     const Facts& candidate, const Facts& unprobed) {
  const std::vector<int>& replays = candidate.replays;
  const bool compiled = unprobed.compilation.graphs_run > 0;
  if (reference.total_replays() > 0) {
    return Obstacle{"the reference run replayed a CUDA graph, so it is not eager",
                    "capture only when run.is_reference is false"};
  }
  if (compiled && replays.empty() &&
      reference.compilation.graphs_run >= candidate.compilation.graphs_run) {
    return Obstacle{"the reference run was compiled too, so it is not eager",
                    "compile only when run.is_reference is false, or use run.capture"};
  }
  const bool compiles_itself =
      candidate.compilation.graphs > 0 && replays.empty() && !candidate.captures;
  if (candidate.capture() == Capture::Compiled || compiles_itself) {
    if (compiled) return std::nullopt;
    return Obstacle{"no compiled code ran in the compared steps",
                    "pass the step or the model to run.capture and call the result inside "
                    "run.step(); see that nothing disables torch.compile"};
  }
  if (std::ranges::any_of(replays, [](int count) { return count >= kFewestReplays; })) {
    return std::nullopt;
  }
  return Obstacle{replays.empty() ? "nothing was captured, so no graph was replayed"
                                  : "no graph was replayed twice in the compared steps",
                  concat("pass the step to run.capture and call it ", calls_needed(config),
                         "; backend: eager compares two loops")};
}

// One function's graph does not vouch for another function.
void check_each_graph(Audit& audit, const Facts& candidate) {
  const auto function_of = [](const std::string& name, const Calls& calls) {
    return calls.first_name.empty() ? name : calls.first_name;
  };
  std::set<std::string> replayed;
  for (const auto& [name, calls] : candidate.functions) {
    if (calls.replays >= kFewestReplays) replayed.insert(function_of(name, calls));
  }
  std::vector<std::string> idle;
  std::vector<std::string> elsewhere;
  std::vector<std::string> again;
  for (const auto& [name, calls] : candidate.functions) {
    if (calls.replays >= kFewestReplays) continue;
    if (replayed.contains(function_of(name, calls))) {
      again.push_back(name);
    } else {
      (calls.compared == 0 && calls.other_replays > 0 ? elsewhere : idle).push_back(name);
    }
  }
  Casebook& casebook = audit.casebook;
  if (!idle.empty()) {
    casebook.obstacles.push_back(
        {concat("the graph of ", list_some(idle), " was not replayed twice in the compared steps"),
         "call each captured function " + calls_needed(audit.config)});
  }
  if (!elsewhere.empty()) {
    casebook.gaps.push_back({"replayed only outside the compared steps", elsewhere});
  }
  if (!again.empty()) {
    casebook.gaps.push_back(
        {"further graphs of a function, with fewer than two replays in the compared steps", again});
  }
  // Inductor makes and drops graphs as it sees fit.
  if (!candidate.functions.empty() || candidate.compilation.graphs > 0) return;
  const auto rare =
      std::ranges::count_if(candidate.replays, [](int count) { return count < kFewestReplays; });
  if (rare > 0) {
    casebook.gaps.push_back({concat(rare, " of the loop's ", candidate.replays.size(),
                                    " graphs, with fewer than two replays in the compared steps")});
  }
}

}  // namespace

void check_contrast(Audit& audit) {
  const Baseline& baseline = audit.baseline();
  const Facts& reference = baseline.reference->facts;
  const Facts& candidate = baseline.probed.trace->facts;
  const bool is_parity = audit.config.has(Check::Parity);
  if (audit.config.compile && !candidate.used_compile_setting) {
    audit.casebook.obstacles.push_back(
        {concat("nothing used the compile setting at ", audit.config.compile->where),
         "set backend: compile and pass the step or the model to run.capture, or leave the setting "
         "out"});
  }
  if (baseline.reference->steps.empty() || stands_alone(audit.config)) return;
  if (!is_parity && !candidate.captures) return;
  if (candidate.capture() == Capture::Nothing) {
    if (is_parity) check_two_loops(audit, reference, *baseline.probed.trace);
    return;
  }
  auto obstacle = idle_backend(audit.config, reference, candidate, baseline.unprobed_facts());
  if (!obstacle) {
    check_each_graph(audit, candidate);
    return;
  }
  // A script has no `run` to ask.
  if (candidate.is_script) {
    obstacle->fix =
        "let the train script capture or compile, and name one that does not as the reference; "
        "backend: compile compiles its model, and backend: eager compares any two scripts";
  }
  audit.casebook.obstacles.push_back(std::move(*obstacle));
}

}  // namespace gradaudit
