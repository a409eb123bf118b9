#include "checks/report/grid.h"

#include <cmath>
#include <map>
#include <tuple>
#include <unordered_map>

#include "checks/compare/comparison.h"
#include "src/site_map.h"

namespace gradaudit {
namespace {

std::optional<int> column_of(const Outcome& outcome) {
  return outcome.before_step ? std::nullopt : std::optional(outcome.step);
}

Standing standing_of(const Outcome& outcome) {
  if (outcome.faulty()) return Standing::Differs;
  if (outcome.bitwise) return Standing::Equal;
  return outcome.limit >= 1 ? Standing::Noisy : Standing::Within;
}

Cell cell_of(const Outcome& outcome) {
  const auto norm = [](const Record* record) {
    return record != nullptr ? static_cast<float>(record->fingerprint.norm) : NAN;
  };
  const bool has_size = !outcome.faulty() || outcome.mismatch == Mismatch::Values;
  return {standing_of(outcome), has_size ? static_cast<float>(outcome.error) : INFINITY,
          static_cast<float>(outcome.limit), norm(outcome.reference), norm(outcome.candidate)};
}

using Placed = std::vector<std::pair<std::size_t, const Outcome*>>;  // With its row.

void add_rows(const Comparison& comparison, Grid& grid, Placed& placed) {
  std::unordered_map<Site, std::size_t, SiteHash> rows;  // By public kind.
  SiteMap<std::size_t> known;
  // State is read last in a step, so what precedes the first step must not give it its place.
  for (const bool before_step : {false, true}) {
    for (const Outcome& outcome : comparison.outcomes) {
      if (outcome.before_step != before_step) continue;
      const std::size_t row = known.get(outcome.site(), [&] {
        const Site shown{outcome.site().name, public_kind(outcome.site().kind)};
        const auto [entry, added] = rows.try_emplace(shown, grid.sites.size());
        if (added) grid.sites.push_back(shown);
        return entry->second;
      });
      placed.emplace_back(row, &outcome);
    }
  }
}

}  // namespace

Grid make_grid(const Comparison& probed, const Comparison& bare) {
  Grid grid;
  Placed placed;
  add_rows(probed, grid, placed);
  grid.probed_sites = grid.sites.size();
  add_rows(bare, grid, placed);
  std::map<std::optional<int>, std::size_t> columns;
  for (const auto& [row, outcome] : placed) columns.try_emplace(column_of(*outcome));
  for (auto& [step, column] : columns) {
    column = grid.steps.size();
    grid.steps.push_back(step);
  }
  grid.cells.resize(grid.sites.size() * columns.size());
  for (const auto& [row, outcome] : placed) {
    Cell& worst = grid.cells[row * columns.size() + columns.at(column_of(*outcome))];
    const Cell cell = cell_of(*outcome);
    if (std::tie(cell.standing, cell.error) >= std::tie(worst.standing, worst.error)) worst = cell;
  }
  return grid;
}

}  // namespace gradaudit
