#include "checks/shards/runs.h"

#include <algorithm>
#include <utility>

#include "checks/compare/steps.h"
#include "checks/shards/join.h"

namespace gradaudit {
namespace {

double eps_of(const Trace& joined) {
  double eps = 0;
  for (const Trace& rank : joined.ranks) {
    if (!rank.steps.empty()) eps = std::max(eps, coarsest_eps(rank.steps[0]));
  }
  return eps;
}

}  // namespace

RunPlan JoinedRuns::completed(RunPlan plan) const {
  plan.limits = limits_;
  plan.tape_captures = false;
  plan.note_layers = !plan.jitter;
  plan.without_dropout = is_without_dropout_;
  plan.placing = {.takes_whole = true};
  if (plan.role == Role::Candidate) plan.placing->splits = splits_.by_name;
  if (plan.jitter && reference_ && eps_ > eps_of(*reference_)) plan.jitter->least_eps = eps_;
  return plan;
}

std::optional<Trace> JoinedRuns::candidate(const RunPlan& plan) {
  std::optional<std::vector<Trace>> shares = runner_(completed(plan));
  if (!shares || !reference_) return std::nullopt;
  Trace joined = join_ranks(std::move(*shares), &*reference_, least_error_);
  eps_ = eps_of(joined);
  return joined;
}

std::optional<Trace> JoinedRuns::answer(RunPlan plan) {
  const bool is_plain = plan.jitter || plan.is_as_written();
  if (plan.role == Role::Bare || plan.inquiry || !plan.keep.empty() || !is_plain) return {};
  limits_ = plan.limits;
  std::optional<Trace> joined;
  if (plan.role == Role::Candidate) {
    joined = candidate(plan);
    if (joined && reference_ && splits_.by_name.empty()) {
      splits_ = find_splits(config_, *reference_, *joined, cutter());
      plan.purpose += ", with its shards in place";
      if (!splits_.by_name.empty()) joined = candidate(plan);
    }
  } else if (std::optional<std::vector<Trace>> shares = runner_(completed(plan))) {
    joined = join_ranks(std::move(*shares));
    if (!reference_ || reference_->lost > 0) reference_ = joined;
  }
  if (joined && is_without_dropout_)
    joined->facts.changed.insert("dropout is off, since ranks draw other masks than one process");
  return joined;
}

void JoinedRuns::leave_out_dropout() {
  is_without_dropout_ = true;
  reference_.reset();
}

RankLines JoinedRuns::lines_of(int rank, int step) const {
  RunPlan plan = completed(
      {.role = Role::Candidate, .purpose = "the candidate's collectives", .last_step = step});
  plan.stage = Stage::None;
  plan.placing = {.notes_lines = true};
  const std::optional<std::vector<Trace>> shares = runner_(plan);
  return shares ? shares->at(rank).facts.lines : RankLines();
}

Cutter JoinedRuns::cutter() const {
  return [this](const Cuts& cuts) -> std::optional<Trace> {
    RunPlan plan =
        completed({.purpose = "parts of the reference's start", .last_step = config_.first_step});
    plan.placing = {.cuts = cuts};
    std::optional<std::vector<Trace>> shares = runner_(plan);
    return shares ? std::optional(std::move(shares->at(0))) : std::nullopt;
  };
}

}  // namespace gradaudit
