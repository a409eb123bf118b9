// What a run finds out about its own gradients, with no reference. docs/gradients.md gives the
// method.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "src/source.h"

namespace gradaudit {

// Such a run is the user's program: the backend captures no graph, and compiled code has no probes
// and draws its own random numbers.
struct Inquiry {
  bool is_full = false;  // Try each custom function, and measure what rounding takes from updates.
  bool notes_mutations = false;
  std::set<std::string> protect;  // The keys of mutations that a copy keeps from having any effect.
  bool seeks_writer = false;      // Of the first of those.
};

// An input is stepped both ways. Both numbers are the change of the results, weighted by an
// incoming gradient.
struct Trial {
  double claimed = 0;   // By the backward.
  double observed = 0;  // In the forward.
  double noise = 0;     // The standard error that rounding gives their difference.
  double slack = 0;     // What curvature, kinks and underflow may add to it.
  double step = 0;      // As a share of each element.
};

enum class Direction : std::uint8_t {
  Random,
  Steepest,  // Along the gradient that the backward gives.
  Outward,   // Along the input itself.
  LastLine,  // Random, with a gradient coming in for the last row and column alone.
  Part,      // Random, in the elements that look wrong.
};

// Some rows, columns or elements of a gradient.
struct Portion {
  std::string pattern;                // Which of those three.
  std::vector<std::int64_t> indices;  // The first of them.
  std::int64_t count = 0;
};

// Of one input, or of several that were stepped together.
struct Derivative {
  std::optional<int> position;  // Among the arguments,
  std::string name;             // or else this, such as a parameter's.
  std::string form;             // "bfloat16 [8, 16]"
  double floor = 0;             // The relative error that a right backward may have.
  std::map<Direction, std::vector<Trial>> trials;
  std::optional<Portion> part;
  std::optional<Portion> unwritten;
  double strides_error = 0;  // How it changes if the incoming gradient has other strides.
  bool is_missing = false;   // The backward gave None.
};

struct TriedFunction {
  std::string name;
  std::vector<std::string> modules;  // That called it with these shapes, strides and types.
  int step = 0;
  std::optional<Source> source;  // Of its backward.
  bool is_compiled = false;
  bool must_take_any_strides = false;  // Or else the loop gave its backward only one layout.
  std::string trouble;                 // Why it could not be tried, or not to the end.
  std::vector<Derivative> derivatives;
};

// A tensor had other values when it was used than when it was saved or passed.
struct Mutation {
  enum class What : std::uint8_t {
    Saved,       // For a backward.
    Kept,        // As an attribute of `ctx`.
    Input,       // Of a custom function's forward.
    Gradient,    // That came in to its backward.
    Recomputed,  // What checkpointing made in place of a saved tensor.
    Result,      // The same of a reentrant checkpoint. No copy can protect this,
    Buffer,      // nor a buffer from a recompute.
  };

  What what = What::Saved;
  std::string key;  // The same in every step and run.
  int step = 0;
  std::string site;              // The module that was running, or the buffer.
  std::string function;          // The custom one, if there is any.
  std::optional<Source> source;  // Of that function, or of the checkpoint.
  double error = 0;
};

// Of a 16-bit parameter's update, as float32 would have made it.
struct KeptUpdate {
  std::string name;
  int step = 0;
  double share = 0;
  double rate = 0;
};

inline constexpr double kLeastKeptShare = 0.5;

struct Answers {
  std::vector<TriedFunction> functions;
  std::vector<Mutation> mutations;
  std::optional<Source> writer;
  std::vector<KeptUpdate> updates;
  std::set<std::string> other_optimizers;      // Of 16-bit parameters, and not torch's own.
  std::map<std::string, Source> replacements;  // Where each parameter took another's place.
};

}  // namespace gradaudit
