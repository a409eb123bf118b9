// The causes that fingerprints alone can show, for runs that have no op tapes.
#include <algorithm>
#include <set>

#include "checks/causes/causes.h"
#include "checks/compare/steps.h"
#include "src/text.h"

namespace gradaudit::causes {
namespace {

bool repeats(const Record& record, const Trace& trace, int step) {
  const Step* previous = trace.find_step(step - 1);
  return previous != nullptr && std::ranges::any_of(previous->records, [&](const Record& other) {
           return other.site == record.site && other.fingerprint.hash == record.fingerprint.hash;
         });
}

MaybeDiagnosis other_input(const Outcome& fault, const Trace& reference, const Trace& candidate) {
  if (!fault.whole() || !is_fed(fault.reference, *reference.find_step(fault.step))) return {};
  if (fault.candidate->graph != 0 && repeats(*fault.candidate, candidate, fault.step) &&
      !repeats(*fault.reference, reference, fault.step)) {
    return Diagnosis{
        .cause = Cause::StaleInput,
        .certain = true,
        .message = "the runs were fed different inputs: the graph read the previous step's again",
        .fix = "copy each batch into the tensor that was captured, with copy_"};
  }
  return Diagnosis{.cause = Cause::DifferentInputs,
                   .message = "the two runs were fed different inputs",
                   .fix =
                       "give both the same data in the same order: seed the shuffling and the "
                       "data workers, and keep a warm-up from taking batches"};
}

std::set<std::string> modules_run(const Step* step) {
  std::set<std::string> names;
  if (step == nullptr) return names;
  for (const Record& record : step->records) {
    if (record.site.kind == Kind::Value) names.emplace(base_name(record.site));
  }
  return names;
}

MaybeDiagnosis other_modules(const Outcome& fault, const Trace& reference, const Trace& candidate) {
  const auto eager = modules_run(reference.find_step(fault.step));
  const auto replayed = modules_run(candidate.find_step(fault.step));
  const auto before = modules_run(candidate.find_step(fault.step - 1));
  if (fault.either().graph == 0 && (fault.candidate == nullptr || fault.candidate->graph == 0)) {
    return {};
  }
  if (eager == replayed || replayed != before ||
      before != modules_run(reference.find_step(fault.step - 1))) {
    return {};
  }
  std::vector<std::string> odd;
  std::ranges::set_symmetric_difference(eager, replayed, std::back_inserter(odd));
  return Diagnosis{.cause = Cause::FrozenBranch,
                   .message = eager.contains(odd[0])
                                  ? concat("eager now runs ", odd[0], ", and the graph does not")
                                  : concat("the graph runs ", odd[0], ", and eager no longer does"),
                   .fix = "capture one graph for each branch, and pick between them outside"};
}

}  // namespace

MaybeDiagnosis from_records(const Outcome& fault, const Trace& reference, const Trace& candidate) {
  if (fault.before_step) return {};
  if (auto diagnosis = other_input(fault, reference, candidate)) return diagnosis;
  if (auto diagnosis = other_modules(fault, reference, candidate)) return diagnosis;
  if (fault.site().kind != Kind::State) return {};
  return other_setting(*reference.find_step(fault.step), *candidate.find_step(fault.step));
}

const Outcome* first_other_input(const Comparison& comparison, const Trace& reference) {
  const auto fault = std::ranges::find_if(comparison.outcomes, [](const Outcome& outcome) {
    return !outcome.before_step && outcome.faulty();
  });
  if (fault == comparison.outcomes.end() || fault->step != reference.steps[0].index) return nullptr;
  return is_fed(fault->reference, reference.steps[0]) ? &*fault : nullptr;
}

}  // namespace gradaudit::causes
