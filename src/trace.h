// All that one run of a loop showed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "src/record.h"
#include "src/source.h"
#include "src/tape.h"

namespace gradaudit {

// The optimizer update that ends a script's step.
struct Update {
  std::map<std::string, std::string> settings;  // The host numbers that it used, such as "lr".
  std::optional<Source> source;
  bool replayed = false;  // Then the settings are those of the capture.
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
};

// What torch.compile did in one run.
struct Compilation {
  int graphs = 0;
  int graph_breaks = 0;
  int skipped_cuda_graphs = 0;
};

// Nodes of the compiler's ATen graphs that lie next to a probe.
struct AtenNodes {
  std::vector<std::string> names;
  std::optional<Source> source;
};

// What the code that ran the loop knows of the run, beside its records.
struct Facts {
  std::string backend;  // The one that ran: never "auto".
  std::string device;
  int rank = 0;
  bool is_script = false;
  bool stopped = false;  // Whether the config's steps ended the loop.
  // Parameters that DDP or a DTensor replicates, each with the lowest rank that has the same copy.
  std::map<std::string, int> replicas;
  bool hides_micro_batches = false;       // Whether FSDP kept some backward's gradients to itself.
  bool watched = false;                   // Whether anything was watched or probed.
  std::set<std::string> names;            // Of watched things, whether or not they were ever seen.
  std::set<std::string> results;          // The names of captured functions.
  std::set<std::string> optimized;        // Parameters that an optimizer owns.
  std::vector<int> replays;               // Of each graph, within the compared steps.
  bool captures = false;                  // Whether the loop called run.capture.
  bool watched_late = false;              // Whether something was watched after a capture.
  std::vector<std::string> limits;        // What the backend cannot see.
  std::set<int> replay_steps;             // In which any graph was replayed.
  bool asked_if_capturing = false;        // Whether captured code asked if it was being captured.
  std::vector<double> dropouts;           // The rates of watched dropout layers.
  std::vector<double> dropouts_left_out;  // In a run without dropout, the rate of each call.
  bool has_other_reference = false;       // Whether the reference is another loop.
  std::set<std::string> batch_norms;  // Watched modules that normalised by a batch's statistics.
  Compilation compilation;
  // Whether both runs are one loop under torch.compile, whose results should be alike in every way.
  bool compiles_same_loop = false;
  // From a run up to AOTAutograd: the nodes that make each probed tensor, and that take it.
  std::map<Site, AtenNodes> nodes_before;
  std::map<Site, AtenNodes> nodes_after;
  std::optional<Failure> failure;

  [[nodiscard]] bool has_compile_backend() const {
    return backend == "compile" || backend == "reduce-overhead";
  }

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
