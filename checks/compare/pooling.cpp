#include "checks/compare/pooling.h"

#include <algorithm>

namespace gradaudit {

std::map<Site, Pooled> pool(const Step& step) {
  std::map<Site, Pooled> sites;
  for (const Record& record : step.records) {
    if (!is_forward(record.site.kind) || record.shape.empty()) continue;
    Pooled& pooled = sites[record.site];
    pooled.squares += record.fingerprint.norm * record.fingerprint.norm;
    pooled.largest = std::max(pooled.largest, record.fingerprint.largest);
    pooled.elements += element_count(record.shape);
    pooled.rows += record.shape[0];
    ++pooled.records;
  }
  return sites;
}

bool is_in_parts(const Pooled& whole, const Pooled& parts) {
  return whole.elements == parts.elements && whole.records < parts.records;
}

bool is_split(const Step& whole, const Step& split) {
  const std::map<Site, Pooled> wholes = pool(whole);
  return std::ranges::any_of(pool(split), [&wholes](const auto& parts) {
    const auto same = wholes.find(parts.first);
    return same != wholes.end() && is_in_parts(same->second, parts.second);
  });
}

}  // namespace gradaudit
