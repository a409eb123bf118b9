// Compares two traces, step by step.
#pragma once

#include <set>
#include <vector>

#include "checks/compare/alignment.h"
#include "checks/compare/local.h"
#include "checks/compare/noise.h"
#include "checks/compare/tolerance.h"
#include "src/config/config.h"
#include "src/trace.h"

namespace gradaudit {

// A compared pair, or a record that one run wrongly lacks. It points into the traces.
struct Outcome : Pair, Judgement {
  int step = 0;
  bool before_step = false;  // State before the first compared step.
  // What local judging measured of it, and whether that gave the judgement.
  const LocalJudgement* local = nullptr;
  bool is_local = false;

  [[nodiscard]] const Site& site() const { return either().site; }
  [[nodiscard]] bool faulty() const { return mismatch != Mismatch::None; }
};

// How two runs relate, which neither's trace can say.
struct Pairing {
  // The reference takes each batch whole, so only final gradients and state are compared.
  bool whole_batch = false;
  // Both are one loop, compiled by the backend on one side. Its results should be alike in every
  // way.
  bool compiles_same_loop = false;
  // If an eager candidate computes in a narrower type than its reference: the eps of that.
  double narrower_eps = 0;
};

struct Comparison {
  std::vector<Outcome> outcomes;  // In the order of execution.
  int steps = 0;
  std::set<Site> one_sided;        // Seen in one run only, or more often there, which was no fault.
  std::set<Site> harmless_inputs;  // They differ, and their module's outputs do not.
  std::set<int>
      skipped_steps;  // In which both runs overflowed, in other places, and made no update.
  // Parameters whose `.grad` the two loops leave differently once the optimizer has used it.
  std::set<std::string> unlike_leftovers;

  [[nodiscard]] const Outcome* first_fault() const;
  [[nodiscard]] bool bitwise() const;
};

Comparison compare(const Config& config, const Trace& reference, const Trace& candidate,
                   const Noise& noise = {}, Pairing pairing = {}, const Local& local = {});

// For a bare run, of which little is seen. `probed` is the comparison of the probed candidate.
Comparison compare_bare(const Config& config, const Trace& reference, const Trace& bare,
                        const Comparison& probed, const Noise& noise = {}, Pairing pairing = {},
                        const Local& local = {});

}  // namespace gradaudit
