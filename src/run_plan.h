// What the checker asks of one run of the user's loop.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "src/inquiry.h"
#include "src/log.h"
#include "src/site.h"

namespace gradaudit {

enum class Role : std::uint8_t {
  Reference,
  Candidate,
  Bare,  // The candidate without probes: only state, results and surviving gradients are read.
};

// How far compiled code goes through torch.compile.
enum class Stage : std::uint8_t { None, Dynamo, AotAutograd, Inductor };

// Results of ops are moved by a few ulps, as other rounding would move them.
struct Jitter {
  int number = 0;  // Of the noise run, from 0. The second of each pair mirrors the first.
  std::uint64_t audit_seed = 0;
  int first_step = 0;
  double least_eps = 0;  // Each op is moved as if its type were no finer than this.

  [[nodiscard]] std::uint64_t seed() const { return audit_seed + number / 2; }
  [[nodiscard]] bool mirrored() const { return number % 2 == 1; }
};

// Before a fault stands, this many pairs of noise runs must have reached its step.
inline constexpr int kNoisePairs = 4;

// Which of its tensors a candidate keeps for local judging.
struct Anchoring {
  int last_step = 0;
  std::optional<std::set<Site>> sites;  // Absent for all.
  std::string set;                      // Their folder among the audit's temporary files.

  [[nodiscard]] bool has(const Site& site) const { return !sites || sites->contains(site); }
};

// At each probe, an eager run measures its own tensor, and goes on with the candidate's.
struct Following {
  std::string set;
  int dither = 0;  // From 1, the seed of what is added to the anchors, as other rounding would.
  std::set<Site> uneven;  // Seen more often in one run than in the other, in some step.
  // Most updates are eager's own, bit for bit. With this they run once, and are not measured.
  bool trusts_updates = false;
};

// How a plain tensor is split over the ranks.
struct Split {
  std::vector<Placement> parts;
  std::vector<int> part_of_rank;
};

// State and final gradients are also read by their positions in the whole tensor.
struct Placing {
  // Also those that are whole, so that their hashes compare with sums over shards.
  bool takes_whole = false;
  std::map<std::string, Split> splits;
  // Parts of the start state that are probed on their own, as `name:part0` and so on.
  std::map<std::string, std::vector<Placement>> cuts;
  bool notes_lines = false;
};

inline constexpr const char* kLoss = "the loss";

// It says all that a run does. It holds no tensor, since ranks run each other's plans.
struct RunPlan {
  Role role = Role::Reference;
  std::string purpose;           // For the progress display.
  std::optional<int> last_step;  // Stop after it, even if the config goes on.

  // What is recorded.
  std::set<Site> keep;           // Sites whose values are wanted,
  std::optional<int> keep_step;  // at this step alone, if one is given.
  bool shelves_values = false;   // Those of finished steps go to a file.
  LogLimits limits;
  std::size_t tape_records = std::size_t{1} << 14;  // Room for the tensors of a step's ops.
  bool note_layers = false;    // Gather the facts that tell why a batch cannot be split.
  bool tape_captures = false;  // Record the ops of captures.
  // Record all ops too, with the fingerprints of their tensors, from the end of the step before
  // this one.
  std::optional<int> tape_from;
  std::set<std::string> writes;    // Probe the unwatched tensors that these calls write.
  bool probe_losses = false;       // Probe the tensor that each backward starts from, as `kLoss`.
  bool probe_input_grads = false;  // It takes a view of each input, which may reorder sums.
  std::optional<Anchoring> anchoring;
  std::vector<std::string> saved_calls;  // Modules to save for a reproduction, in the last step.
  std::optional<Placing> placing;

  // Interventions: how the run departs from the loop as written. Python has a context manager for
  // each.
  std::optional<Stage> stage;
  std::optional<Jitter> jitter;
  std::optional<Following> following;
  // Code that asks is told that it is being captured, where the candidate replayed: in those calls
  // of captured functions, or for a loop that captures by itself, in these steps.
  std::optional<std::set<int>> capturing_steps;
  bool without_dropout = false;
  double loss_factor = 1;  // Each backward starts from this, in place of 1.
  // A script's DataLoaders give the samples that they gave to the first reference with this set.
  bool shares_batches = false;
  std::optional<Inquiry> inquiry;

  // Whether nothing of ours could make the loop raise. A reference is eager by definition.
  [[nodiscard]] bool is_as_written() const {
    return !tape_from && writes.empty() && !probe_losses && loss_factor == 1 && !jitter &&
           !capturing_steps && !without_dropout && !probe_input_grads && !anchoring && !following &&
           (!inquiry || (!inquiry->notes_mutations && inquiry->protect.empty())) &&
           (!stage || role == Role::Reference);
  }
};

}  // namespace gradaudit
