// How every site fared in every step, for the pictures of a report.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "src/site.h"

namespace gradaudit {

struct Comparison;

// From best to worst.
enum class Standing : std::uint8_t { Unseen, Equal, Within, Noisy, Differs };

// The worst of a site's tensors in one step.
struct Cell {
  Standing standing = Standing::Unseen;
  float error = 0;  // Relative; infinite if the tensors differ in more than their finite values.
  float limit = 0;
  float reference_norm = 0;
  float candidate_norm = 0;
};

struct Grid {
  std::vector<Site> sites;       // In the order of execution.
  std::size_t probed_sites = 0;  // The sites after these are those of the run without probes.
  std::vector<std::optional<int>> steps;  // The state before the first has no number.
  std::vector<Cell> cells;                // Site by site.
};

Grid make_grid(const Comparison& probed, const Comparison& bare);

}  // namespace gradaudit
