#include "checks/compare/pooling.h"

#include <algorithm>
#include <set>
#include <vector>

namespace gradaudit {
namespace {

// One call of a module, from its first input to its last output.
struct Forward {
  std::size_t first = 0;
  std::size_t last = 0;
  std::set<std::string_view> outputs;
  bool has_gradient = false;
};

// Which records lie in a call without gradients, of a module whose other calls have them.
std::vector<bool> evaluations(const Step& step) {
  std::map<std::string_view, std::vector<Forward>> modules;
  for (std::size_t i = 0; i < step.records.size(); ++i) {
    const Site& site = step.records[i].site;
    if (!is_forward(site.kind)) continue;
    const bool is_output = site.kind == Kind::Value;
    std::vector<Forward>& calls = modules[base_name(site)];
    if (calls.empty() ||
        (is_output ? calls.back().outputs.contains(site.name) : !calls.back().outputs.empty())) {
      calls.push_back({.first = i});
    }
    calls.back().last = i;
    if (!is_output) continue;
    calls.back().outputs.insert(site.name);
    calls.back().has_gradient |= step.records[i].requires_grad;
  }
  std::vector<bool> marks(step.records.size());
  for (const auto& [name, calls] : modules) {
    if (std::ranges::none_of(calls, &Forward::has_gradient)) continue;
    for (const Forward& call : calls) {
      if (call.has_gradient || call.outputs.empty()) continue;
      std::fill(marks.begin() + call.first, marks.begin() + call.last + 1, true);
    }
  }
  return marks;
}

}  // namespace

std::map<Site, Pooled> pool(const Step& step) {
  std::map<Site, Pooled> sites;
  const std::vector<bool> is_evaluation = evaluations(step);
  for (std::size_t i = 0; i < step.records.size(); ++i) {
    const Record& record = step.records[i];
    if (!is_forward(record.site.kind) || record.shape.empty() || is_evaluation[i]) continue;
    Pooled& pooled = sites[record.site];
    pooled.squares += record.fingerprint.norm * record.fingerprint.norm;
    pooled.largest = std::max(pooled.largest, record.fingerprint.largest);
    pooled.elements += element_count(record.shape);
    pooled.rows += record.shape[0];
    ++pooled.records;
  }
  return sites;
}

const Record* first_shared(const Step& whole, const std::map<Site, Pooled>& parts) {
  const std::map<Site, Pooled> wholes = pool(whole);
  const auto first = std::ranges::find_if(whole.records, [&](const Record& record) {
    return wholes.contains(record.site) && parts.contains(record.site);
  });
  return first == whole.records.end() ? nullptr : &*first;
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
