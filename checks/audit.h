// An audit: the runs that its checks share, and what they have filed.
#pragma once

#include <map>
#include <optional>

#include "checks/explain/explainer.h"
#include "checks/report/report.h"
#include "checks/runs/baseline.h"
#include "src/config/config.h"

namespace gradaudit {

class Audit {
 public:
  // It borrows the config.
  Audit(const Config& settings, Runner runner, Loops known, Herald herald = nullptr)
      : config(settings), loops(known), runs(std::move(runner), std::move(herald)) {}
  Audit(const Audit&) = delete;
  Audit& operator=(const Audit&) = delete;
  ~Audit() = default;

  // Run and compared on first use. Throws a ConfigError if a pattern matches nothing.
  const Baseline& baseline();
  Explainer& explainer();

  // The run of `check: gradients`, made on first use; null if the runner cannot make it.
  TracePtr inquiry();
  // The compiler hides custom functions and saved tensors. Without one, it is the same run.
  TracePtr uncompiled_inquiry();

  // The first that rounding does not explain. The first call may take noise runs, and then ends the
  // life of all roots and outcomes from before it.
  std::optional<Root> first_difference();

  // Takes the candidate's differences for rounding if none is larger than its site's noise was in
  // another audit. Returns whether it did. It comes before any check.
  bool accept_by(const std::map<Site, double>& limits);

  // A finding of this rank.
  void file(Finding finding);

  const Config& config;
  const Loops loops;
  Runs runs;
  Casebook casebook;

 private:
  std::unique_ptr<Baseline> baseline_;
  std::unique_ptr<Explainer> explainer_;
  std::optional<TracePtr> inquiry_;
  std::optional<TracePtr> uncompiled_inquiry_;
  bool knows_rounding_ = false;
  std::optional<Root> first_difference_;
};

// Those that the config picks. Passes on whatever the runner throws.
void run_checks(Audit& audit);

// Takes all that has been filed.
Report conclude(Audit& audit);

// Both of the above.
Report audit(const Config& config, Runner runner, Loops loops = {}, Herald herald = nullptr);

}  // namespace gradaudit
