// What the checker asks of one run of the user's loop.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "src/log.h"
#include "src/site.h"

namespace gradaudit {

enum class Role : std::uint8_t {
  Reference,
  Candidate,
  Bare,  // The candidate without probes: only state, results and surviving gradients are read.
};

// How far compiled code goes through torch.compile.
enum class Stage : std::uint8_t { None, Dynamo, AotAutograd, Inductor, AsWritten };

// Results of ops are moved by a few ulps, as other rounding would move them.
struct Jitter {
  std::uint64_t seed = 0;
  bool mirrored = false;
  int first_step = 0;
};

// Before a fault stands, this many pairs of noise runs must have reached its step.
inline constexpr int kNoisePairs = 4;

// Noise runs count from 0, and the second of each pair mirrors the first.
inline Jitter jitter_of_run(std::uint64_t number, std::uint64_t seed, int first_step) {
  return {seed + number / 2, number % 2 == 1, first_step};
}

// How a reference run departs from the plain loop.
struct Variant {
  // Code that asks is told that it is being captured, where the candidate replayed: in those calls
  // of captured functions, or for a loop that captures by itself, in these steps.
  std::set<int> capturing_steps;
  bool without_dropout = false;
};

struct RunPlan {
  Role role = Role::Reference;
  std::string purpose;           // For the progress display.
  std::optional<int> last_step;  // Stop after it, even if the config goes on.
  std::set<Site> keep;           // Sites whose values are wanted,
  std::optional<int> keep_step;  // at this step alone, if one is given.
  LogLimits limits;
  std::optional<Jitter> jitter;
  Variant variant;
  Stage stage = Stage::AsWritten;
  bool tape_captures = false;  // Record the ops of captures.
  // Record all ops too, with the fingerprints of their tensors, from the end of the step before
  // this one.
  std::optional<int> tape_from;
};

}  // namespace gradaudit
