// The checks, a file for each. A check files findings, notes, obstacles and gaps in the audit's
// casebook. It goes on after a finding that the config allows, and never sees the report.
#pragma once

#include <array>
#include <optional>

#include "checks/audit.h"

namespace gradaudit {

void check_accumulation(Audit& audit);
void check_parity(Audit& audit);
void check_gradients(Audit& audit);
void check_ranks(Audit& audit);
void check_activity(Audit& audit);
void check_contrast(Audit& audit);

struct ListedCheck {
  void (*run)(Audit&);
  std::array<std::optional<Check>, 2> only_for;  // The words under `check:` that pick it, or none.
};

// Parity comes after the sums, whose faults account for a difference and spare its noise runs, and
// before the derivatives, whose runs may go on meanwhile. The sensitivity is known only after it.
inline constexpr auto kChecks = std::to_array<ListedCheck>({
    {check_accumulation, {Check::Accumulation, Check::Gradients}},
    {check_parity},
    {check_gradients, {Check::Gradients}},
    {check_ranks},
    {check_activity},
    {check_contrast},
});

}  // namespace gradaudit
