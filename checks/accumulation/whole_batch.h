// Holds the micro-batches of a step against a reference that takes the batch whole.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checks/accumulation/reduction.h"
#include "checks/accumulation/unclipped.h"
#include "checks/accumulation/weight_noise.h"
#include "checks/explain/explainer.h"
#include "checks/report/casebook.h"

namespace gradaudit {

class WholeBatch {
 public:
  WholeBatch(const Config& config, const Baseline& baseline, Runs& runs, Explainer& explainer)
      : config_(config),
        baseline_(baseline),
        runs_(runs),
        explainer_(explainer),
        weight_noise_(config, baseline, runs) {}

  // The findings that the config allows, and then at most one that it does not. The parameters in
  // `broken` are left out.
  std::vector<Finding> wrong_weights(const Step& step, const std::set<std::string>& broken);

  // If clipping may have hidden a factor in some step, and no run could tell.
  [[nodiscard]] const std::optional<Obstacle>& obstacle() const { return obstacle_; }

  // Of each fit so far.
  [[nodiscard]] const std::vector<double>& resolutions() const { return resolutions_; }

 private:
  // One step's windows in both runs.
  struct Sides {
    Sides(const Trace& split_run, const Trace& whole_run, int step);

    PooledWindows parts;
    PooledWindows wholes;
  };

  double rounding_of(const std::vector<Window>& windows, const std::vector<Window>& wholes,
                     const Step& step);
  std::optional<Finding> first_wrong(const std::vector<Window>& windows,
                                     const std::vector<Window>& wholes, const Step& step);
  std::optional<Finding> hidden_factor(const std::vector<Window>& windows,
                                       const std::vector<Window>& wholes, const Step& step,
                                       double rounding);
  Finding apart_from_clipping(Finding finding, const std::vector<Window>& windows,
                              const std::vector<Window>& wholes, const Step& step);

  struct Rerun {
    bool has_fit = false;
    double rounding = 0;  // How far a weight could be off without a finding.
    std::optional<Finding> finding;
  };

  // The weights of the same parameters in runs that nothing clips.
  Rerun weigh_unclipped(const std::vector<Window>& windows, const Step& step, double rounding);

  const Config& config_;
  const Baseline& baseline_;
  Runs& runs_;
  Explainer& explainer_;
  WeightNoise weight_noise_;
  std::optional<Unclipped> unclipped_;
  bool has_asked_unclipped_ = false;
  std::optional<Obstacle> obstacle_;
  std::vector<double> resolutions_;
};

}  // namespace gradaudit
