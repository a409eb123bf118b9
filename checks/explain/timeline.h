// A tape laid out in the order of execution, with each replay spelt out as its graph's ops.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "src/tape.h"

namespace gradaudit {

// One execution of an op.
struct Moment {
  const Op* op = nullptr;
  int step = 0;
  bool inside_step = false;            // Or before it.
  int replay = 0;                      // 0 for an eager op.
  const Bindings* bindings = nullptr;  // As of the latest replay; null before any.
  std::uint64_t stream = 0;            // For the main stream of a capture, that of the replay.

  [[nodiscard]] bool in(int index) const { return inside_step && step == index; }
};

class Timeline;

// One tensor at one moment.
struct Spot {
  const Timeline* timeline = nullptr;
  std::size_t at = 0;
  const Use* use = nullptr;

  [[nodiscard]] const Moment& moment() const;
  [[nodiscard]] const Op& op() const { return *moment().op; }
  [[nodiscard]] bool in_graph() const { return moment().replay > 0; }

  // Null where none was taken.
  [[nodiscard]] const Fingerprint* fingerprint() const;

  // Another tensor of the same op.
  [[nodiscard]] Spot with(const Use& other) const { return {timeline, at, &other}; }

  // The latest earlier output that overlaps this tensor's memory.
  [[nodiscard]] std::optional<Spot> writer() const;

  // The latest earlier view op that gave this very window on the storage.
  [[nodiscard]] std::optional<Spot> viewer() const;
};

// Both have fingerprints, and they are equal, or unequal.
bool agree(const Spot& one, const Spot& other);
bool differ(const Spot& one, const Spot& other);

// The relative error of `candidate`; infinite for another shape, NaN or infinity.
double error_between(const Spot& reference, const Spot& candidate);

// Of two tensors of one run: whether they share memory.
bool overlap(const Use& one, const Use& other);

// Whatever their storages are.
bool same_window(const Use& one, const Use& other);

// Borrows the tape.
class Timeline {
 public:
  explicit Timeline(const Tape& tape);

  [[nodiscard]] const Tape& tape() const { return tape_; }
  [[nodiscard]] const std::vector<Moment>& moments() const { return moments_; }

  // The tensor that the `occurrence`th probe of a site read in a step; from 0, or -1 for the last.
  [[nodiscard]] std::optional<Spot> probe(const Site& site, int step, int occurrence) const;

  // How often ops of this name ran in a step.
  [[nodiscard]] int count(const std::string& name, int step) const;

  // Whether a graph allocated the storage.
  [[nodiscard]] bool is_graph_memory(StorageId storage) const;

  [[nodiscard]] bool is_freed(StorageId storage) const;

  // Where a graph was captured; 0 if that was before the timeline starts.
  [[nodiscard]] std::size_t capture_position(int graph) const;

 private:
  const Tape& tape_;
  std::vector<Moment> moments_;
  std::set<StorageId> graph_memory_;
  std::map<int, std::size_t> captures_;
};

}  // namespace gradaudit
