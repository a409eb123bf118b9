#include "checks/diff.h"

#include <algorithm>
#include <limits>
#include <map>

#include "checks/audit.h"
#include "checks/report/ballots.h"
#include "checks/runs/lockstep.h"
#include "checks/runs/stored.h"
#include "checks/shards.h"
#include "checks/shards/share.h"
#include "src/text.h"

namespace gradaudit {
namespace {

// An entry of a recording's provenance, with a list's words joined; empty if it has none.
std::string text_of(const Json& provenance, const char* key) {
  if (!provenance.contains(key)) return "";
  std::vector<std::string> words;
  for (const Json& word : provenance[key]) {
    if (word.is_string()) words.push_back(word.get<std::string>());
  }
  return join(words, " ");
}

// What the two recordings say differently of where they come from.
std::optional<Finding> provenance_note(const Recording& reference, const Recording& candidate) {
  const Json one = Json::parse(reference.provenance);
  const Json other = Json::parse(candidate.provenance);
  std::vector<std::string> changes;
  if (reference.config.seed != candidate.config.seed) {
    changes.push_back(concat("seed (", reference.config.seed, ", ", candidate.config.seed, ")"));
  }
  for (const char* key : {"torch", "cuda", "device", "commit"}) {
    const auto text = [key](const Json& json) {
      return text_of(json, key).empty() ? "none" : text_of(json, key);
    };
    if (text(one) != text(other))
      changes.push_back(concat(key, " (", text(one), ", ", text(other), ")"));
  }
  if (changes.empty()) return std::nullopt;
  return Finding{.message = "the recordings differ in " + join(changes, ", ")};
}

// A small L2 error may still hold one element that is not close, and traces hold no elements.
std::optional<Obstacle> needs_elements(const Config& config, const Comparison& comparison) {
  for (const Outcome& outcome : comparison.outcomes) {
    if (!outcome.needs_values) continue;
    const Tolerance tolerance = select(config, outcome.site()).value_or(Tolerance{});
    const double error =
        distance(outcome.reference->fingerprint, outcome.candidate->fingerprint).error;
    if (tolerance.mode != Tolerance::Mode::Elementwise || 2 * error <= tolerance.atol) continue;
    return Obstacle{concat(describe(outcome.site()),
                           " differs, and a trace has no elements to hold to rtol and atol"),
                    "give the tolerance as {relative: ...}", Obstacle::Sort::Comparison};
  }
  return std::nullopt;
}

void file_limits(Audit& audit) {
  const Comparison& comparison = audit.baseline().probed.comparison;
  if (auto obstacle = needs_elements(audit.config, comparison)) {
    audit.casebook.obstacles.push_back(std::move(*obstacle));
  } else if (std::ranges::any_of(comparison.outcomes, &Outcome::needs_values)) {
    audit.casebook.gaps.push_back(
        {"exact errors: traces hold no values, so those near a limit are estimates"});
  }
}

Subject subject_of(const Recording& reference, const Recording& candidate) {
  const Json one = Json::parse(reference.provenance);
  const Json other = Json::parse(candidate.provenance);
  return {text_of(other, "command"), text_of(one, "command"), text_of(other, "torch")};
}

class Differ {
 public:
  Differ(const Config& config, const Recording& reference, const Recording& candidate)
      : config_(config), reference_(reference), candidate_(candidate) {
    // One rank's records at a time are in memory, with the digests of all.
    for (int rank = 0; rank < reference.ranks && reference.ranks > 1 && !joins(); ++rank) {
      reference_ranks_.push_back(digest(config, read(reference, rank)));
      candidate_ranks_.push_back(digest(config, read(candidate, rank)));
    }
  }

  [[nodiscard]] Report compare_rank(int rank) const {
    Trace reference = read(reference_, rank);
    Trace candidate = read(candidate_, rank);
    reference.ranks = reference_ranks_;
    candidate.ranks = candidate_ranks_;
    Casebook ends;
    account_for_end(reference_, reference, candidate, ends);
    account_for_end(candidate_, candidate, reference, ends);
    keep_common_steps(reference, candidate);
    candidate.facts.backend = "eager";            // Nothing need have been captured,
    candidate.facts.used_compile_setting = true;  // or compiled.

    const int noise_runs = reference_.noise_runs(rank);
    const auto noise = [&, has_start = !reference.start.empty()](int number) {
      if (number >= noise_runs) return std::optional<Trace>();
      Trace jittered = read(reference_, rank, number + 1);
      if (!has_start) jittered.start.clear();
      return std::optional(std::move(jittered));
    };
    Audit audit(config_, stored_runs(std::move(reference), std::move(candidate), noise),
                {.has_other_reference = true, .is_script = true});
    audit.casebook = std::move(ends);
    run_checks(audit);
    file_limits(audit);
    if (auto note = provenance_note(reference_, candidate_)) audit.casebook.notes.push_back(*note);
    return named(conclude(audit));
  }

  [[nodiscard]] bool joins() const { return reference_.ranks != candidate_.ranks; }

  [[nodiscard]] Report compare_joined() const {
    std::vector<Trace> reference = shares_of(reference_, 0);
    std::vector<Trace> candidate = shares_of(candidate_, 0);
    Casebook ends;
    for (Trace& rank : reference) account_for_end(reference_, rank, candidate[0], ends);
    for (Trace& rank : candidate) account_for_end(candidate_, rank, reference[0], ends);
    ends.obstacles.resize(std::min<std::size_t>(ends.obstacles.size(), 1));
    ends.gaps.resize(std::min<std::size_t>(ends.gaps.size(), 1));
    for (Trace& rank : candidate) keep_common_steps(reference[0], rank);
    for (Trace& rank : reference) keep_common_steps(rank, candidate[0]);
    if (auto note = provenance_note(reference_, candidate_)) ends.notes.push_back(*note);

    const bool has_start = !reference[0].start.empty();
    std::map<Role, std::vector<Trace>> unasked;
    unasked[Role::Reference] = std::move(reference);
    unasked[Role::Candidate] = std::move(candidate);
    const auto runner = [&](const RunPlan& plan) -> std::optional<std::vector<Trace>> {
      if (!plan.jitter) {
        auto run = unasked.extract(plan.role);
        return run ? std::optional(std::move(run.mapped())) : std::nullopt;
      }
      if (plan.jitter->number >= reference_.noise_runs(0)) return std::nullopt;
      std::vector<Trace> jittered = shares_of(reference_, plan.jitter->number + 1);
      for (Trace& rank : jittered) rank.start.resize(has_start ? rank.start.size() : 0);
      return jittered;
    };
    return named(audit_ranks(config_, runner, std::move(ends)));
  }

 private:
  [[nodiscard]] Report named(Report report) const {
    report.title = concat(reference_.path.string(), " vs ", candidate_.path.string());
    report.backend = "diff";
    report.subject = subject_of(reference_, candidate_);
    return report;
  }

  [[nodiscard]] std::vector<Trace> shares_of(const Recording& recording, int noise) const {
    std::vector<Trace> shares;
    shares.reserve(recording.ranks);
    for (int rank = 0; rank < recording.ranks; ++rank)
      shares.push_back(share_of(read(recording, rank, noise)));
    return shares;
  }

  // Only what both recordings probed and the config selects, in the config's steps.
  [[nodiscard]] Trace read(const Recording& recording, int rank, int noise = 0) const {
    Trace trace = joins() ? recording.read_with_shards(rank, noise) : recording.read(rank, noise);
    const auto is_unshared = [this](const Record& record) {
      return !select(reference_.config, record.site) || !select(candidate_.config, record.site) ||
             !select(config_, record.site);
    };
    std::erase_if(trace.start, is_unshared);
    for (Step& step : trace.steps) std::erase_if(step.records, is_unshared);
    keep_steps(trace, config_.first_step, config_.end_step.value_or(kEndless));
    return trace;
  }

  static void keep_steps(Trace& trace, int first, int end) {
    if (!trace.steps.empty() && trace.steps[0].index < first) trace.start.clear();
    std::erase_if(trace.steps,
                  [=](const Step& step) { return step.index < first || step.index >= end; });
  }

  static int end_of(const Trace& trace) {
    return trace.steps.empty() ? 0 : trace.steps.back().index + 1;
  }

  // A script that ended by itself is not made to look as long as the other.
  static void keep_common_steps(Trace& one, Trace& other) {
    int first = 0;
    int end = kEndless;
    for (const Trace* trace : {&one, &other}) {
      if (!trace->steps.empty()) first = std::max(first, trace->steps[0].index);
      if (trace->is_cut_off || trace->facts.stopped || trace->facts.failure) {
        end = std::min(end, end_of(*trace));
      }
    }
    keep_steps(one, first, end);
    keep_steps(other, first, end);
    if (one.start.empty()) other.start.clear();
  }

  void account_for_end(const Recording& recording, Trace& trace, const Trace& other,
                       Casebook& casebook) const {
    const std::string name = recording.path.string();
    Facts& facts = trace.facts;
    const bool blames_capture = &recording == &candidate_ && !other.facts.failure &&
                                (!facts.replays.empty() || facts.compilation.graphs > 0);
    if (facts.failure && !blames_capture) {
      casebook.obstacles.push_back({concat("in ", name, ", ", facts.failure->message),
                                    "mend the script, and record it again",
                                    Obstacle::Sort::Recording});
      facts.failure.reset();
      facts.stopped = true;
    } else if (trace.is_cut_off && trace.steps.empty()) {
      casebook.obstacles.push_back({name + " was cut off before a step ended", "record it again",
                                    Obstacle::Sort::Recording});
    } else if (trace.is_cut_off && end_of(trace) < config_.end_step.value_or(kEndless)) {
      casebook.obstacles.push_back(
          {concat(name, " was cut off after step ", end_of(trace) - 1),
           concat("record it again, or compare what it has with steps: {to: ", end_of(trace), "}"),
           Obstacle::Sort::Recording});
    } else if (facts.stopped && end_of(trace) < end_of(other)) {
      casebook.gaps.push_back({concat("steps from ", end_of(trace), " on, where ", name, " ends")});
    }
  }

  static constexpr int kEndless = std::numeric_limits<int>::max();

  const Config& config_;
  const Recording& reference_;
  const Recording& candidate_;
  std::vector<Trace> reference_ranks_;
  std::vector<Trace> candidate_ranks_;
};

}  // namespace

Report diff(const Config& config, const Recording& reference, const Recording& candidate) {
  const Differ differ(config, reference, candidate);
  if (differ.joins()) return differ.compare_joined();
  std::vector<Report> reports;
  std::vector<std::string> ballots;
  ballots.reserve(reference.ranks);
  for (int rank = 0; rank < reference.ranks; ++rank) {
    ballots.push_back(ballot_of(reports.emplace_back(differ.compare_rank(rank))));
  }
  Report& report = reports[elect(ballots)];
  if (reference.ranks > 1) speak_for_all(report, ballots);
  return std::move(report);
}

}  // namespace gradaudit
