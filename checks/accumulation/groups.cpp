#include "checks/accumulation/groups.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "checks/accumulation/fit.h"

namespace gradaudit {

Groups by_turn(const std::vector<Window>& windows, const std::vector<Window>& wholes) {
  std::map<std::string_view, int> surplus;
  for (const Window& window : windows) ++surplus[window.name];
  for (const Window& whole : wholes) --surplus[whole.name];
  std::map<int, std::vector<Window>> turns;
  for (const Window& window : windows) {
    if (surplus[window.name] == 0) turns[window.turn].push_back(window);
  }
  Groups groups;
  for (auto& [turn, group] : turns) groups.push_back(std::move(group));
  return groups;
}

Groups by_multiple(const std::vector<Window>& windows, const std::vector<Window>& wholes) {
  Groups groups;
  std::vector<double> multiples;  // Of each group's first.
  for (const Window& window : windows) {
    const Window* whole = counterpart(window, wholes);
    const Record& sum = *window.batches.back().sum;
    if (whole == nullptr || element_count(sum.shape) < kFewestElements) continue;
    const double multiple = sum.fingerprint.norm / whole->batches.back().sum->fingerprint.norm;
    if (!std::isnormal(multiple)) continue;
    std::size_t at = 0;
    while (at < groups.size() && (groups[at][0].batches.size() != window.batches.size() ||
                                  std::fabs(multiple / multiples[at] - 1) > kGroupWidth)) {
      ++at;
    }
    if (at == groups.size()) {
      groups.emplace_back();
      multiples.push_back(multiple);
    }
    groups[at].push_back(window);
  }
  return groups;
}

}  // namespace gradaudit
