// Answers an audit's plans with runs of all ranks, joined.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "checks/runs/runs.h"
#include "checks/shards/splits.h"

namespace gradaudit {

// Gives each rank's share of one run, or nothing if it cannot make such a run.
using RanksRunner = std::function<std::optional<std::vector<Trace>>(const RunPlan& plan)>;

class JoinedRuns {
 public:
  // It borrows the config.
  JoinedRuns(const Config& config, RanksRunner runner, double least_error)
      : config_(config), runner_(std::move(runner)), least_error_(least_error) {}

  // As a Runner. The reference comes before the candidate.
  std::optional<Trace> answer(RunPlan plan);

  // For all later runs, which begin with a new reference.
  void leave_out_dropout();

  [[nodiscard]] RankLines lines_of(int rank, int step) const;
  [[nodiscard]] Cutter cutter() const;
  [[nodiscard]] const Splits& splits() const { return splits_; }

  // Of the narrowest type that the candidate computes in.
  [[nodiscard]] double eps() const { return eps_; }

 private:
  [[nodiscard]] RunPlan completed(RunPlan plan) const;
  std::optional<Trace> candidate(const RunPlan& plan);

  const Config& config_;
  RanksRunner runner_;
  double least_error_;
  bool is_without_dropout_ = false;
  std::optional<Trace> reference_;
  LogLimits limits_;
  Splits splits_;
  double eps_ = 0;
};

}  // namespace gradaudit
