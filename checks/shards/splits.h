// Finds from the start state how plain tensors are split over the ranks.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "src/config/config.h"
#include "src/run_plan.h"
#include "src/trace.h"

namespace gradaudit {

using Cuts = std::map<std::string, std::vector<Placement>>;

// Gives the share of a reference run that has probed those parts of its start state, if it can.
using Cutter = std::function<std::optional<Trace>(const Cuts& cuts)>;

// A rank that holds another part of a tensor than it should.
struct Stray {
  std::string name;
  int rank = 0;
  Placement held;
  Placement due;
};

struct Splits {
  std::map<std::string, Split> by_name;
  // Its other tensors of that many parts lie elsewhere. That may be on purpose.
  std::optional<Stray> unlike_others;
};

// For the start state that did not join. Where no part of the reference has a rank's bits, the
// parts go in the order of the ranks.
Splits find_splits(const Config& config, const Trace& reference, const Trace& candidate,
                   const Cutter& cut);

// A rank whose shard of the first of those tensors is the reference's at another rank's place. All
// must have such a rank: a smaller layer from the same seed begins with the larger one's numbers.
std::optional<Stray> find_stray(const Trace& candidate, const std::vector<std::string>& names,
                                const Cutter& cut);

}  // namespace gradaudit
