#include "checks/explain/compilation.h"

#include <algorithm>
#include <array>

#include "checks/runs/following.h"
#include "src/text.h"

namespace gradaudit {
namespace {

constexpr std::size_t kNodesShown = 12;
constexpr double kSameFault = 0.7;

struct StageText {
  std::optional<Stage> stage;  // Absent where no run can stop there.
  const char* key;
  const char* account;
  const char* fix;
};

constexpr auto kStages = std::to_array<StageText>({
    {Stage::Dynamo, "dynamo", "Dynamo brings it in: backend=\"eager\" has it too",
     "look for Python state that Dynamo fixed or reordered, or keep this code out of the graph "
     "with torch.compiler.disable"},
    {Stage::AotAutograd, "aot_autograd",
     "AOTAutograd brings it in: backend=\"aot_eager\" has it, and backend=\"eager\" does not",
     "look for in-place updates of tensors that the backward needs, for autocast regions, for a "
     "requires_grad that changes, and for Python values read under allow_in_graph; or keep this "
     "code out of the graph with torch.compiler.disable"},
    {Stage::Inductor, "inductor", "Inductor brings it in: backend=\"aot_eager\" does not have it",
     "keep this code out of the graph with torch.compiler.disable, and report it to PyTorch"},
});

constexpr StageText kCudaGraphs{
    {},
    "cuda_graphs",
    "CUDA graphs bring it in: compiled code without them is right",
    "clone results that outlive the next call, or compile without CUDA graphs"};

constexpr StageText kOwnBackend{
    {},
    "backend",
    "the compile backend brings it in: backend=\"aot_eager\" does not have it",
    "look at what that backend does to the graph, or keep this code out of the graph with "
    "torch.compiler.disable"};

// What the candidate's own run went through last.
const StageText& last_stage(const Facts& facts) {
  const auto is_other = [](const std::string& backend) {
    return backend != "inductor" && backend != "aot_eager" && backend != "eager";
  };
  const std::set<std::string>& backends = facts.compilation.backends;
  if (std::ranges::any_of(backends, is_other)) return kOwnBackend;
  if (!facts.replays.empty()) return kCudaGraphs;
  if (backends.contains("inductor")) return kStages[2];
  return kStages[backends.contains("aot_eager") ? 1 : 0];
}

// The nodes that make an activation or its gradient, or for a parameter, its module's backward.
const AtenNodes* nodes_at(const Site& site, const Facts& facts) {
  const bool is_activation = is_of_activation(site.kind);
  const std::size_t dot = site.name.rfind('.');
  const std::string module = dot == std::string::npos ? "model" : site.name.substr(0, dot);
  const auto& all = is_activation ? facts.nodes_before : facts.nodes_after;
  const Site wanted = is_activation ? site : Site{module, Kind::Grad};
  for (const auto& [probe, nodes] : all) {
    if (probe.kind == wanted.kind && (probe.name == wanted.name || base_name(probe) == wanted.name))
      return &nodes;
  }
  return nullptr;
}

void add_nodes(const Site& site, const Facts& facts, Finding& finding) {
  const AtenNodes* nodes = nodes_at(site, facts);
  if (nodes == nullptr) return;
  finding.evidence["aten_nodes"] = nodes->names;
  finding.details.push_back({"nodes", list_some(nodes->names, kNodesShown)});
  if (!finding.source) finding.source = nodes->source;
}

// A fault at the edge of its limit may fall just inside it in another run, and is the same fault.
bool shows_fault(const Side& side, const Outcome& fault) {
  return std::ranges::any_of(side.comparison.outcomes, [&fault](const Outcome& other) {
    const bool is_there = other.reference == fault.reference;
    if (fault.is_local && is_there && other.local != nullptr) {
      return is_as_large(other.local->measured.candidate, *fault.local, kSameFault);
    }
    if (is_there && other.faulty()) return true;
    // These are judged without noise runs, so any rounding is a fault then.
    if (fault.error == 0 || fault.is_local) return false;
    if (other.local != nullptr && !is_there) return false;
    return other.faulty() || (is_there && other.error >= kSameFault * fault.error);
  });
}

}  // namespace

void name_stage(const Config& config, Runs& runs, const Baseline& baseline, const Root& root,
                Finding& finding) {
  const Facts& facts = root.side->trace->facts;
  if (facts.compilation.graphs == 0) return;
  if (finding.cause == Cause::StartState)
    finding.fix.insert(0, "load checkpoints before torch.compile, which renames the weights; and ");
  if (root.outcome->before_step) return;
  if (finding.cause == Cause::Nondeterministic) return;  // Any stage may be spared by chance.
  const auto plan = [&](Role role, Stage stage, const std::string& name) {
    RunPlan made = baseline.plan(role, "candidate, compiled up to " + name);
    made.last_step = root.outcome->step;
    made.stage = stage;
    return made;
  };
  const auto run = [&](Stage stage, const std::string& name) {
    return judge_variant(config, runs, baseline, root, plan(root.side->role, stage, name));
  };
  const Side uncompiled = run(Stage::None, "nothing");
  TracePtr before = uncompiled.trace;
  if (!before) return;
  if (shows_fault(uncompiled, *root.outcome)) {
    finding.evidence["stage"] = facts.replays.empty() ? Json() : Json(kCudaGraphs.key);
    finding.details.push_back(
        {"stage", "not the compiler: the fault stays when nothing is compiled"});
    return;
  }

  // The candidate's own run stands for the last stage, with the user's mode and options.
  const std::set<std::string>& backends = facts.compilation.backends;
  const StageText* culprit = &last_stage(facts);
  TracePtr with_nodes;
  for (const StageText& stage : kStages) {
    if (&stage == culprit || !stage.stage) break;
    if (stage.stage == Stage::Inductor && !backends.contains("inductor")) break;
    const Side staged = run(*stage.stage, stage.key);
    if (!staged.trace) return;
    if (stage.stage == Stage::AotAutograd && root.side->role != Role::Bare)
      with_nodes = staged.trace;
    if (shows_fault(staged, *root.outcome)) {
      culprit = &stage;
      break;
    }
    before = staged.trace;
  }
  // A run that stopped short of the fault does not show that its stage is free of it.
  if (const auto& failure = before->facts.failure) {
    finding.details.push_back({"stage", "unknown: with less compiled, " + failure->message});
    return;
  }
  finding.evidence["stage"] = culprit->key;
  finding.details.insert(finding.details.begin(), {"stage", culprit->account});
  if (culprit == &kOwnBackend) {
    finding.details.insert(finding.details.begin() + 1, {"backend", join(backends, ", ")});
  }
  finding.fix = culprit->fix;
  if (finding.cause == Cause::DifferentInputs) {
    finding.cause = Cause::WrongForward;
    finding.message = "compiled code computes this input, and it is the first tensor that differs";
  }
  if (!with_nodes)
    with_nodes = runs.run(plan(Role::Candidate, Stage::AotAutograd, "its ATen graphs"));
  if (with_nodes) add_nodes(root.outcome->site(), with_nodes->facts, finding);
}

std::optional<Finding> probe_effect_note(const Baseline& baseline) {
  const Compilation& with = baseline.probed.trace->facts.compilation;
  const Compilation& without = baseline.unprobed_facts().compilation;
  // Blocks that share compiled code without probes are each compiled with them.
  const bool breaks = with.graph_breaks > 0 && without.graph_breaks == 0;
  const bool skips = with.skipped_cuda_graphs > 0 && without.skipped_cuda_graphs == 0;
  if (!breaks && !skips) return std::nullopt;
  return Finding{.message = concat("only with probes did the compiler ",
                                   breaks ? "break a graph" : "skip a CUDA graph",
                                   "; the run without them is compiled as yours is")};
}

}  // namespace gradaudit
