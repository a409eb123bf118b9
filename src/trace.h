// All that one run of a loop showed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <numeric>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "src/backend.h"
#include "src/inquiry.h"
#include "src/measurement.h"
#include "src/record.h"
#include "src/source.h"
#include "src/tape.h"

namespace gradaudit {

// What the optimizers did in one step.
struct Update {
  std::map<std::string, std::string> settings;  // The host numbers that it used, such as "lr".
  std::optional<Source> source;
  bool replayed = false;                   // Then the settings are those of the capture.
  std::set<std::string> without_gradient;  // Their parameters whose `.grad` was None.
};

struct Step {
  int index = 0;
  std::vector<Record> records;  // In the order of execution.
  std::optional<Update> update;
};

// The exception that ended a candidate run.
struct Failure {
  std::optional<int> step;
  std::string message;
  std::string fix;  // Empty if the backend knows none.
  std::optional<Source> source;
  std::string traceback;
  bool is_of_emulation = false;  // A real graph might hold what the replay backend refused.
};

struct GraphBreak {
  std::optional<Source> source;
  std::string reason;
};

// What torch.compile did in one run.
struct Compilation {
  int graphs = 0;
  int graph_breaks = 0;
  int skipped_cuda_graphs = 0;
  int graphs_run = 0;              // Those of `graphs` that ran in a compared step or a capture,
  std::set<std::string> backends;  // and who compiled them, such as "inductor".
  std::vector<GraphBreak> breaks;  // Each line and reason once.
};

// How a function from run.capture fared under a backend that makes graphs.
struct Calls {
  int compared = 0;        // In the compared steps,
  int replays = 0;         // and how many of those its graph served.
  int other_replays = 0;   // Outside them.
  std::string first_name;  // If the same function was captured before: under which name.
};

// Nodes of the compiler's ATen graphs that lie next to a probe.
struct AtenNodes {
  std::vector<std::string> names;
  std::optional<Source> source;
};

// The lines of one rank that may be to blame if its gradients are not one process's.
struct RankLines {
  std::optional<Source> outside_autograd;  // A collective on a tensor that a backward goes through.
  std::optional<Source> unused_result;     // A collective whose result nothing reads.
  std::optional<Source> reduction;         // The last collective on a gradient.
  std::optional<Source> scaling;           // The last product or quotient in a gradient's place.
};

// What the code that ran the loop knows of the run, beside its records. A fact counts what ran in
// the compared steps, and not what merely exists. None speaks of another run.
struct Facts {
  std::string backend;  // What run.capture would use: never "auto".
  std::string device;
  int rank = 0;
  bool is_script = false;
  bool stopped = false;          // Whether the config's steps ended the loop.
  std::optional<int> open_step;  // A compared step that the loop began and never ended.
  bool asked_role = false;       // Whether the loop read run.is_reference.
  // Parameters that DDP or a DTensor replicates, each with the lowest rank that has the same copy.
  std::map<std::string, int> replicas;
  bool has_comm_hook = false;        // Whether DDP reduces with a hook of the loop's choice.
  bool hides_micro_batches = false;  // Whether FSDP kept some backward's gradients to itself.
  bool watched = false;              // Whether anything was watched or probed.
  std::set<std::string> names;       // Of watched things, whether or not they were ever seen.
  // Each watched root module, with the names of its modules, parameters and buffers.
  std::map<std::string, std::set<std::string>> models;
  std::set<std::string> results;           // The names of captured functions.
  std::set<std::string> optimized;         // Parameters that an optimizer owns.
  std::vector<int> replays;                // Of each graph.
  std::map<std::string, Calls> functions;  // Without those that are only part of another's graph.
  bool captures = false;                   // Whether the loop called run.capture.
  bool watched_late = false;               // Whether something was watched after a capture.
  std::vector<std::string> limits;         // What the backend cannot see.
  std::set<std::string> changed;           // How this run was not the user's program, in words.
  bool used_compile_setting = false;
  std::set<int> replay_steps;             // In which any graph was replayed, compared or not.
  bool asked_if_capturing = false;        // Whether captured code asked if it was being captured.
  std::vector<double> dropouts_left_out;  // In a run without dropout, the rate of each call.
  // These three are noted only if the plan says so.
  std::set<std::string> batch_norms;  // Watched modules that normalised by a batch's statistics.
  std::vector<double> dropouts;       // The rates of watched dropout layers.
  bool draws = false;  // Whether a default generator moved on between a step's calls of modules.
  // Of a script: a checksum of each sample that it took from a DataLoader, by pass and layout.
  std::map<std::string, std::vector<std::uint32_t>> samples;
  bool has_fixed_batches = false;  // Whether some batch holds more than plain tensors.
  Compilation compilation;
  // From a run up to AOTAutograd: the nodes that make each probed tensor, and that take it.
  std::map<Site, AtenNodes> nodes_before;
  std::map<Site, AtenNodes> nodes_after;
  std::optional<Failure> failure;
  std::vector<Failure> refusals;  // Why a script's model was not captured. The run went on.
  RankLines lines;                // If the plan asks for them.

  [[nodiscard]] Capture capture() const { return capture_of(backend); }

  [[nodiscard]] int total_replays() const { return std::reduce(replays.begin(), replays.end()); }

  // The lowest rank with the same copy of a parameter, if it is replicated.
  [[nodiscard]] std::optional<int> leader_of(const std::string& name) const {
    const auto found = replicas.find(name);
    return found == replicas.end() ? std::nullopt : std::optional(found->second);
  }
};

struct Trace {
  Facts facts;
  Tape tape;                  // Empty unless the run's plan asked for one.
  std::vector<Record> start;  // State before the first compared step.
  std::vector<Step> steps;
  std::vector<Measurement> measurements;   // Of a run that follows anchors.
  Answers answers;                         // Of a run with an inquiry.
  std::map<Site, std::string> unreadable;  // With what kind of tensor each was.
  std::uint64_t lost = 0;                  // The most observations that one step lost.
  std::uint64_t lost_values = 0;
  bool is_cut_off = false;   // A stored run that was killed, or is still going.
  std::vector<Trace> ranks;  // In a distributed run, each rank's digest, this one's too.

  // Null if the run did not finish that step.
  [[nodiscard]] const Step* find_step(int index) const {
    const auto found = std::ranges::lower_bound(steps, index, {}, &Step::index);
    return found != steps.end() && found->index == index ? &*found : nullptr;
  }
};

}  // namespace gradaudit
