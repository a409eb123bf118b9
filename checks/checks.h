// The checks, a file for each. A check files findings, notes, obstacles and gaps in the audit's
// casebook. It goes on after a finding that the config allows, and never sees the report.
#pragma once

#include <array>
#include <optional>

#include "checks/audit.h"

namespace gradaudit {

void check_accumulation(Audit& audit);
void check_parity(Audit& audit);
void check_ranks(Audit& audit);
void check_activity(Audit& audit);
void check_contrast(Audit& audit);

struct ListedCheck {
  void (*run)(Audit&);
  std::optional<Check> only_for;  // The word under `check:` that picks it; absent if any does.
};

// Accumulation comes before parity, since its findings account for what differs from a whole batch,
// and spare the noise runs. The sensitivity is known only after parity.
inline constexpr auto kChecks = std::to_array<ListedCheck>({
    {check_accumulation, Check::Accumulation},
    {check_parity},
    {check_ranks},
    {check_activity},
    {check_contrast},
});

}  // namespace gradaudit
