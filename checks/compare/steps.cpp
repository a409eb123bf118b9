#include "checks/compare/steps.h"

#include <algorithm>
#include <span>
#include <tuple>
#include <unordered_map>

#include "checks/compare/alignment.h"

namespace gradaudit {
namespace {

bool nearly_overflows(const Step& step) {
  constexpr double kNearLargestHalf = 65504.0 / 8;
  return std::ranges::any_of(step.records, [](const Record& record) {
    return is_gradient(record.site.kind) && record.fingerprint.largest >= kNearLargestHalf;
  });
}

}  // namespace

double coarsest_eps(const Step& step) {
  double eps = 0;
  for (const Record& record : step.records) {
    if (info(record.dtype).size >= 2) eps = std::max(eps, info(record.dtype).eps);
  }
  return eps;
}

bool is_fed(const Record* record, const Step& step) {
  return record != nullptr && record->site.kind == Kind::Input && !record->requires_grad &&
         std::none_of(step.records.data(), record,
                      [](const Record& earlier) { return earlier.site.kind == Kind::Value; });
}

bool overflows(const Step& step) {
  return std::ranges::any_of(step.records, [](const Record& record) {
    return is_parameter_gradient(record.site.kind) && record.fingerprint.nonfinite() > 0;
  });
}

std::set<std::string_view> moved_in(const Trace& trace, const Step& step) {
  const Step* previous = trace.find_step(step.index - 1);
  std::unordered_map<std::string_view, std::uint64_t> before;
  for (const Record& record : previous != nullptr ? previous->records : trace.start) {
    if (record.site.kind == Kind::State) before.emplace(record.site.name, record.fingerprint.hash);
  }
  std::set<std::string_view> moved;
  for (const Record& record : step.records) {
    if (record.site.kind != Kind::State) continue;
    const auto old = before.find(record.site.name);
    if (old == before.end() || old->second != record.fingerprint.hash)
      moved.insert(record.site.name);
  }
  return moved;
}

bool makes_no_update(const Trace& trace, const Step& step) {
  const std::set<std::string_view> moved = moved_in(trace, step);
  bool is_read = false;
  for (const Record& record : step.records) {
    if (record.site.kind != Kind::State || !trace.facts.optimized.contains(record.site.name))
      continue;
    if (moved.contains(record.site.name)) return false;
    is_read = true;
  }
  return is_read;
}

bool are_identical(const Trace& one, const Trace& other) {
  const auto essence = [](const Record& record) {
    return std::tie(record.fingerprint.hash, record.dtype, record.shape);
  };
  const auto are_equal = [&](const std::vector<Record>& some, const std::vector<Record>& others) {
    return have_same_sites(some, others) && std::ranges::equal(some, others, {}, essence, essence);
  };
  return are_equal(one.start, other.start) &&
         std::ranges::equal(one.steps, other.steps, are_equal, &Step::records, &Step::records);
}

bool skip_differently(const Trace& reference, const Trace& other, int step) {
  const Step* expected = reference.find_step(step);
  const Step* got = other.find_step(step);
  if (expected == nullptr || got == nullptr) return false;
  if (overflows(*expected)) {
    return !overflows(*got) && makes_no_update(reference, *expected) &&
           !makes_no_update(other, *got);
  }
  // A run without probes may have cleared its gradients before they were read.
  const auto is_final = [](const Record& record) { return record.site.kind == Kind::FinalGrad; };
  return nearly_overflows(*expected) && std::ranges::none_of(got->records, is_final) &&
         makes_no_update(other, *got) && !makes_no_update(reference, *expected);
}

}  // namespace gradaudit
