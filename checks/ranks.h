// Distributed audits: what ranks tell each other, and how their reports become one.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checks/report/report.h"
#include "src/config/config.h"
#include "src/run_plan.h"

namespace gradaudit {

// Whether one run of the loop can serve two ranks that want these plans.
bool is_same_run(RunPlan one, RunPlan other);

// What other ranks need of a run: fingerprints of parameters and their gradients. No values.
Trace digest(const Config& config, const Trace& trace);

// The first parameter or final gradient that differs between ranks which should have the same:
// those that DDP or a DTensor replicates it on, or all, if it is the same on all in the reference.
std::optional<Finding> find_disagreement(const Config& config, const Trace& reference,
                                         const Trace& candidate);

// Whether one finding arose before another.
bool precedes(const Finding& one, const Finding& other);

// What a rank tells the others of its report.
std::string ballot_of(const Report& report);

// The rank whose report speaks for all: the first to go wrong, or else to be inconclusive.
int elect(const std::vector<std::string>& ballots);

// Makes the elected report true of all ranks.
void speak_for_all(Report& report, const std::vector<std::string>& ballots);

}  // namespace gradaudit
