#include "checks/gradients/mutations.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>
#include <utility>

#include "checks/compare/comparison.h"
#include "checks/compare/steps.h"
#include "checks/report/casebook.h"
#include "src/text.h"

namespace gradaudit {
namespace {

using What = Mutation::What;
using Suspects = std::span<const Mutation* const>;

constexpr double kLeastError = 1e-4;

struct Account {
  const char* key;
  Cause cause;
  Kind kind;
  const char* message;  // After the name of the function, or else of the module.
  const char* fix;
};

constexpr const char* kRepeat =
    "make the checkpointed code repeat itself: draw from torch's default generators, and let "
    "nothing that it reads change before the backward";

// In the order of the enum.
constexpr auto kAccounts = std::to_array<Account>({
    {"saved", Cause::SavedTensorChanged, Kind::Value,
     " saved a tensor for its backward, which was overwritten before that ran",
     "write to a copy, or only after the backward"},
    {"kept", Cause::SavedTensorChanged, Kind::Value,
     " keeps a tensor on ctx, which was overwritten before its backward ran",
     "pass it to ctx.save_for_backward, so that autograd and checkpointing know of it"},
    {"input", Cause::SavedTensorChanged, Kind::Input,
     " overwrites an input in its forward, and that tensor is still needed",
     "write to new memory; or call ctx.mark_dirty, and autograd will refuse such a use"},
    {"gradient", Cause::SavedTensorChanged, Kind::Grad,
     " overwrites the incoming gradient in its backward, and another branch still needs that",
     "write the result to new memory"},
    {"recomputed", Cause::WrongRecompute, Kind::Value,
     " gets other values from checkpointing than its forward saved", kRepeat},
    {"result", Cause::WrongRecompute, Kind::Value,
     " gets other results from checkpointing than its forward had", kRepeat},
    {"buffer", Cause::WrongRecompute, Kind::State,
     " is changed a second time when checkpointing recomputes its module",
     "keep that module out of the checkpoint, or put its buffers back after the recompute"},
});

const Account& account_of(const Mutation& mutation) {
  return kAccounts.at(static_cast<std::size_t>(mutation.what));
}

Finding finding_of(const Mutation& mutation) {
  const Account& account = account_of(mutation);
  const std::string& who = mutation.function.empty() ? mutation.site : mutation.function;
  Finding finding{.cause = account.cause,
                  .step = mutation.step,
                  .source = mutation.source,
                  .message = (who.empty() ? "the loop" : who) + account.message,
                  .fix = account.fix};
  if (!who.empty()) finding.site = {mutation.site.empty() ? who : mutation.site, account.kind};
  finding.place.is_at_record = false;
  finding.summary =
      account.cause == Cause::WrongRecompute
          ? concat("checkpointing does not repeat the forward in step ", mutation.step)
          : concat("a tensor is overwritten in step ", mutation.step, " while it is still needed");
  finding.evidence["changed"] = account.key;
  if (!mutation.function.empty()) finding.evidence["function"] = mutation.function;
  return finding;
}

// The gradient that changes most when some tensors are protected.
struct Harm {
  int step = 0;
  Site site;
  double error = 0;
};

class Search {
 public:
  Search(const Config& config, Runs& runs, RunPlan plan, const Trace& noted)
      : config_(config), runs_(runs), plan_(std::move(plan)), noted_(noted) {}

  std::optional<Finding> among(Suspects suspects) {
    std::optional<Harm> harm = suspects.empty() ? std::nullopt : harm_of(suspects);
    if (!harm) return std::nullopt;
    plan_.last_step = harm->step;
    // The shortest start of the list that makes a difference ends with a guilty one.
    std::size_t harmless = 0;
    while (suspects.size() > harmless + 1) {
      const Suspects fewer = suspects.first((harmless + suspects.size()) / 2);
      if (const std::optional<Harm> less = harm_of(fewer)) {
        suspects = fewer;
        harm = less;
      } else {
        harmless = fewer.size();
      }
    }
    return explain(*suspects.back(), *harm);
  }

 private:
  Finding explain(const Mutation& mutation, const Harm& harm) {
    Finding finding = finding_of(mutation);
    finding.step = harm.step;
    finding.relative_error = harm.error;
    finding.evidence["gradient"] = harm.site.name;
    finding.details.push_back({"effect", concat("with a copy in its place, ", describe(harm.site),
                                                " differs by ", scientific(harm.error))});
    if (mutation.what == What::Recomputed) return finding;
    const TracePtr traced =
        run({.protect = {mutation.key}, .seeks_writer = true}, "the line that overwrites it");
    if (traced && traced->answers.writer) finding.source = traced->answers.writer;
    return finding;
  }

  std::optional<Harm> harm_of(Suspects suspects) {
    Inquiry inquiry;
    for (const Mutation* suspect : suspects) inquiry.protect.insert(suspect->key);
    const TracePtr safe =
        run(std::move(inquiry), concat("with copies of ", counted(suspects.size(), "tensor")));
    if (!safe) return std::nullopt;
    std::optional<Harm> worst;
    for (const Outcome& outcome : compare(config_, *safe, noted_).outcomes) {
      if (worst && outcome.step > worst->step) break;
      const Kind kind = outcome.site().kind;
      if ((kind != Kind::ParamGrad && kind != Kind::State) || !is_beyond_noise(outcome)) continue;
      // A copy has taken what was meant for the tensor, so later steps prove nothing.
      if (kind == Kind::State) break;
      if (!worst || error_of(outcome) > worst->error)
        worst = {outcome.step, outcome.site(), error_of(outcome)};
    }
    return worst;
  }

  static double error_of(const Outcome& outcome) {
    return outcome.mismatch == Mismatch::Nonfinite ? INFINITY : outcome.error;
  }

  // Kernels with atomics make two plain runs differ too.
  bool is_beyond_noise(const Outcome& outcome) {
    constexpr double kMargin = 10;
    if (outcome.bitwise || !outcome.whole() || error_of(outcome) <= kLeastError) return false;
    if (error_of(outcome) <= coarsest_eps(*noted_.find_step(outcome.step))) return false;
    if (!std::exchange(knows_noise_, true)) {
      const TracePtr again = run({}, "candidate, again");
      for (const Outcome& other : compare(config_, again ? *again : noted_, noted_).outcomes) {
        double& most = noise_[{other.step, other.site()}];
        most = std::max(most, error_of(other));
      }
    }
    return error_of(outcome) > kMargin * noise_[{outcome.step, outcome.site()}];
  }

  TracePtr run(Inquiry inquiry, std::string purpose) {
    RunPlan plan = plan_;
    plan.inquiry = std::move(inquiry);
    plan.purpose = std::move(purpose);
    return runs_.run(std::move(plan));
  }

  const Config& config_;
  Runs& runs_;
  RunPlan plan_;
  const Trace& noted_;
  bool knows_noise_ = false;
  std::map<std::pair<int, Site>, double> noise_;
};

// A kernel with atomics recomputes other bits.
bool is_rounding(const Mutation& mutation, const Trace& noted) {
  const Step* step = noted.find_step(mutation.step);
  if (mutation.what != What::Recomputed && mutation.what != What::Result) return false;
  return step == nullptr || mutation.error <= std::max(10 * kLeastError, 4 * coarsest_eps(*step));
}

// New values in a tensor hardly ever come to that.
bool is_a_multiple(const Outcome& fault) {
  constexpr double kLeastCosine = 1 - 1e-5;
  if (fault.mismatch != Mismatch::Values || element_count(fault.either().shape) < kBuckets)
    return false;
  const Sketch& expected = *fault.reference->fingerprint.sketch;
  const Sketch& got = *fault.candidate->fingerprint.sketch;
  const double along = std::inner_product(got.begin(), got.end(), expected.begin(), 0.0);
  return fault.error > 0.1 && std::fabs(along) > kLeastCosine * l2_norm(expected) * l2_norm(got);
}

}  // namespace

std::vector<Finding> find_mutations(const Config& config, Runs& runs, const RunPlan& plan,
                                    const Trace& noted) {
  std::vector<Finding> findings;
  std::array<std::vector<const Mutation*>, 2> suspects;  // Those that the config allows come last.
  std::set<std::string> keys;
  for (const Mutation& mutation : noted.answers.mutations) {
    if (is_rounding(mutation, noted) || !keys.insert(mutation.key).second) continue;
    Finding finding = finding_of(mutation);
    if (mutation.what == What::Result || mutation.what == What::Buffer) {
      finding.relative_error = mutation.error;
      findings.push_back(std::move(finding));
    } else {
      suspects.at(is_allowed(config, finding) ? 1 : 0).push_back(&mutation);
    }
  }
  for (const std::vector<const Mutation*>& some : suspects) {
    if (auto finding = Search(config, runs, plan, noted).among(some))
      findings.insert(findings.begin(), std::move(*finding));
  }
  return findings;
}

std::optional<RunPlan> plan_for_mutations(const Config& config, const Baseline& baseline,
                                          const Root& root) {
  const Outcome& fault = *root.outcome;
  const Facts& facts = root.side->trace->facts;
  const Kind kind = fault.site().kind;
  const bool is_of_sum = is_parameter_gradient(kind) && kind != Kind::ParamGrad;
  if (config.has(Check::Gradients) || !baseline.loops.may_differ(facts) ||
      baseline.pairing.whole_batch || !facts.replays.empty() || fault.before_step || is_of_sum ||
      is_a_multiple(fault)) {
    return std::nullopt;
  }
  return RunPlan{.role = Role::Candidate,
                 .purpose = "the candidate's saved tensors",
                 .last_step = fault.step,
                 .stage = Stage::None,
                 .inquiry = Inquiry{.notes_mutations = true}};
}

void explain_by_mutations(const Config& config, Runs& runs, const Baseline& baseline,
                          const Root& root, Finding& finding) {
  const std::optional<RunPlan> plan = plan_for_mutations(config, baseline, root);
  if (!plan) return;
  const TracePtr noted = runs.run(*plan);
  if (!noted || noted->facts.failure) return;
  for (Finding& cause : find_mutations(config, runs, *plan, *noted)) {
    // A buffer accounts for itself alone.
    const bool is_of_buffer = cause.site && cause.site->kind == Kind::State;
    if (is_of_buffer ? cause.site != finding.site : is_allowed(config, cause)) continue;
    finding.cause = cause.cause;
    finding.message = std::move(cause.message);
    finding.fix = std::move(cause.fix);
    finding.source = std::move(cause.source);
    finding.evidence.update(cause.evidence);
    finding.evidence.erase("op_diff");
    std::erase_if(finding.details, [](const Detail& detail) { return detail.label == "starts"; });
    finding.details.insert(finding.details.begin(), cause.details.begin(), cause.details.end());
    return;
  }
}

}  // namespace gradaudit
