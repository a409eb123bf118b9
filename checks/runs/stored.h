// The runner of traces that were made earlier.
#pragma once

#include "checks/runs/runs.h"

namespace gradaudit {

// The reference's noise run of that number, from 0, if it has one.
using StoredNoise = std::function<std::optional<Trace>(int number)>;

// It gives each of the two traces once, and noise runs by their number. It has no other run.
Runner stored_runs(Trace reference, Trace candidate, StoredNoise noise = {});

}  // namespace gradaudit
