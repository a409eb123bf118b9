#include "checks/explain/walk.h"

#include <algorithm>
#include <span>

#include "checks/causes/causes.h"
#include "checks/explain/trail_end.h"

namespace gradaudit {
namespace {

// An op whose output is this many times further off than any input has added an error of its own.
constexpr double kGrowth = 8;

MaybeDiagnosis first_answer(std::span<const causes::Rule> rules, const Scene& scene) {
  for (const causes::Rule rule : rules) {
    if (MaybeDiagnosis diagnosis = rule(scene)) return diagnosis;
  }
  return {};
}

// Of the inputs that feed this output, the pair that differs most.
std::optional<Scene> worst_inputs(const Scene& written) {
  std::optional<Scene> worst;
  double largest = -1;
  // A foreach op works on each position of its lists alone.
  const bool by_position = written.candidate.use->position >= 0 &&
                           (written.candidate.op().name.starts_with("aten._foreach_") ||
                            written.candidate.op().name.starts_with("aten._fused_"));
  for (const Use& replayed : written.candidate.op().inputs) {
    const bool own = by_position && replayed.position >= 0;
    if (own && replayed.position != written.candidate.use->position) continue;
    const int position = own ? written.reference.use->position : replayed.position;
    for (const Use& eager : written.reference.op().inputs) {
      if (eager.argument != replayed.argument || eager.position != position) continue;
      const Scene inputs{written.reference.with(eager), written.candidate.with(replayed)};
      const double error = error_between(inputs.reference, inputs.candidate);
      if (differ(inputs.reference, inputs.candidate) && error > largest) {
        largest = error;
        worst = inputs;
      }
    }
  }
  return worst;
}

// Steps over a copy that only one run makes, such as that into a static buffer.
bool skip_copy(Scene& read) {
  for (const auto& [own, other] :
       {std::pair(&read.candidate, &read.reference), std::pair(&read.reference, &read.candidate)}) {
    const auto writer = own->writer();
    const auto source = writer && agree(*writer, *own) ? copied_from(*writer) : std::nullopt;
    if (source && differ(*source, *other)) {
      *own = *source;
      return true;
    }
  }
  return false;
}

// The latest writers whose outputs differ. Later ones that agree filled other parts of the tensor.
std::optional<Scene> differing_writers(const Scene& read) {
  Scene from = read;
  for (;;) {
    const auto eager = from.reference.writer();
    const auto replayed = from.candidate.writer();
    if (!eager || !replayed || eager->op().name != replayed->op().name) return std::nullopt;
    if (differ(*eager, *replayed)) return Scene{*eager, *replayed};
    if (element_count(eager->use->shape) >= element_count(read.reference.use->shape)) return {};
    from.reference.at = eager->at;
    from.candidate.at = replayed->at;
  }
}

// Whether two calls that prepare a step are not the same one, as when each builds another layer.
// Then a run reads the wrong tensor, and how that was made says nothing.
bool are_other_calls(const Scene& written) {
  if (written.reference.moment().inside_step || written.candidate.moment().inside_step)
    return false;
  const auto twin = counterpart(written.candidate, *written.reference.timeline);
  return twin && twin->at != written.reference.at;
}

// A fault that was judged locally began after the latest anchors. What differs before them is
// rounding, so its line is that of the op which has added the most error since.
class LocalStretch {
 public:
  explicit LocalStretch(const Outcome& fault) : has_ended_(!fault.is_local) {}

  // Copies are skipped on one side at a time, so the sides may pass their anchors in turn.
  void read(const Scene& scene) {
    if (has_ended_ || !worst_) return;
    is_candidate_anchored_ = is_candidate_anchored_ || is_anchor(scene.candidate);
    is_reference_anchored_ = is_reference_anchored_ || is_anchor(scene.reference);
    has_ended_ = is_candidate_anchored_ && is_reference_anchored_;
  }

  void written(const Scene& scene, double added) {
    is_candidate_anchored_ = is_reference_anchored_ = false;
    if (has_ended_ || (worst_ && !(added > most_added_))) return;
    worst_ = scene;
    most_added_ = added;
  }

  [[nodiscard]] MaybeDiagnosis end() const {
    return has_ended_ && worst_ ? MaybeDiagnosis(trail_end(*worst_)) : std::nullopt;
  }

 private:
  static bool is_anchor(const Spot& spot) {
    const std::optional<Spot> writer = spot.writer();
    const auto since = std::span(spot.timeline->moments()).first(spot.at);
    return std::ranges::any_of(since.subspan(writer ? writer->at : 0), [&](const Moment& moment) {
      const Op& op = *moment.op;
      return op.probe && op.probe->kind != Kind::SurvivingGrad && !op.inputs.empty() &&
             overlap(op.inputs[0], *spot.use);
    });
  }

  std::optional<Scene> worst_;
  double most_added_ = 0;
  bool is_candidate_anchored_ = false;
  bool is_reference_anchored_ = false;
  bool has_ended_;  // Any other fault has no such stretch.
};

// Every turn moves to an earlier moment of at least one tape, so it ends.
Diagnosis walk(Scene read, LocalStretch& stretch) {
  Scene arrival = read;
  for (;;) {
    stretch.read(read);
    if (MaybeDiagnosis diagnosis = first_answer(causes::kOfReads, read)) return *diagnosis;
    if (skip_copy(read)) continue;
    const std::optional<Scene> written = differing_writers(read);
    if (!written) {
      const MaybeDiagnosis diagnosis = causes::other_ops(read);
      return diagnosis ? *diagnosis : trail_end_at_writers(arrival, read);
    }
    if (are_other_calls(*written)) return trail_end(read);

    const std::optional<Scene> inputs = worst_inputs(*written);
    if (!inputs) return first_answer(causes::kOfWrites, *written).value_or(trail_end(*written));
    const double after = error_between(written->reference, written->candidate);
    const double before = error_between(inputs->reference, inputs->candidate);
    stretch.written(*written, after - before);
    if (after > kGrowth * before) {
      if (MaybeDiagnosis diagnosis = causes::frozen_setting(*written)) return *diagnosis;
    }
    arrival = read = *inputs;
  }
}

MaybeDiagnosis follow(const Outcome& fault, int reference_occurrence, int candidate_occurrence,
                      const Timeline& eager, const Timeline& replayed) {
  Site site = fault.site();
  if (!fault.whole()) {
    if (auto diagnosis = causes::changed_requires_grad(fault, replayed)) return diagnosis;
    if (auto diagnosis = causes::replaced_parameter(fault, replayed)) return diagnosis;
    if (auto diagnosis = causes::dropped_grad(fault, replayed)) return diagnosis;
    if (auto diagnosis = causes::unused_parameter(fault, eager, replayed)) return diagnosis;
    site.kind = Kind::State;  // What the absence did to the parameter may still lead somewhere.
  }
  const bool is_state = site.kind == Kind::State;  // It is also read before the first step.
  const auto expected = eager.probe(site, fault.step, is_state ? -1 : reference_occurrence);
  const auto got = replayed.probe(site, fault.step, is_state ? -1 : candidate_occurrence);
  if (!expected || !got || !differ(*expected, *got)) return {};
  if (auto diagnosis = causes::idle_host_state(fault, {*expected, *got})) return diagnosis;
  LocalStretch stretch(fault);
  const Diagnosis found = walk({*expected, *got}, stretch);
  return found.cause ? found : stretch.end().value_or(found);
}

}  // namespace

MaybeDiagnosis walk_back(const Outcome& fault, int reference_occurrence, int candidate_occurrence,
                         const Tape& reference, const Tape& candidate) {
  const Timeline eager(reference);
  const Timeline replayed(candidate);
  MaybeDiagnosis found = follow(fault, reference_occurrence, candidate_occurrence, eager, replayed);
  if (found && found->cause == Cause::NotReplayed) return found;
  // Where a step's work was never done, the trail leads into the step before, and means nothing.
  MaybeDiagnosis idle = causes::only_captured(fault, eager, replayed);
  return idle ? idle : found;
}

}  // namespace gradaudit
