// What rounding explains, measured on the user's own loop. docs/tolerances.md gives the method.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "checks/compare/tolerance.h"
#include "src/trace.h"

namespace gradaudit {

class Noise {
 public:
  // Takes in a run with jitter, which may be shorter. `reference` is always the same, and outlives
  // this. Returns false if it had to stop where a scaler skipped another update than the
  // reference's, since all that follows is off by a whole update.
  bool add(const Trace& reference, const Trace& jittered);

  // For a record of the reference; null until a run has been added.
  [[nodiscard]] const Wobble* of(const Record* record) const;

  // Whether rounding alone decides if the site is seen, as for an expert that gets few tokens.
  [[nodiscard]] bool comes_and_goes(const Site& site) const { return flickering_.contains(site); }

 private:
  // For each record of a step, under the address of the step's first.
  using Wobbles = std::map<const Record*, std::vector<Wobble>>;

  void measure(std::span<const Record> reference, std::span<const Record> jittered);
  void spread(const Trace& reference);

  Wobbles own_;     // At each record's own step.
  Wobbles spread_;  // With the neighbouring steps.
  std::set<Site> flickering_;
};

}  // namespace gradaudit
