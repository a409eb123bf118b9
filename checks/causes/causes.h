// The causes that op tapes can show, a file for each, and the order in which they are asked. Every
// function returns nothing unless the tapes hold its evidence.
#pragma once

#include <array>

#include "checks/compare/comparison.h"
#include "checks/explain/diagnosis.h"

namespace gradaudit::causes {

using Rule = MaybeDiagnosis (*)(const Scene&);

// Of a tensor that is read with different values.
MaybeDiagnosis unwritten_result(const Scene& read);
MaybeDiagnosis rebound_name(const Scene& read);
MaybeDiagnosis rebound_argument(const Scene& read);
MaybeDiagnosis frozen_index(const Scene& read);
MaybeDiagnosis frozen_target(const Scene& read);
MaybeDiagnosis frozen_host_scalar(const Scene& read);
MaybeDiagnosis escaped_op(const Scene& read);
MaybeDiagnosis overwritten_result(const Scene& read);
MaybeDiagnosis other_tensor(const Scene& read);
MaybeDiagnosis extra_op(const Scene& read);
MaybeDiagnosis rebound_state(const Scene& read);
MaybeDiagnosis stale_buffer(const Scene& read);
MaybeDiagnosis freed_buffer(const Scene& read);
MaybeDiagnosis stream_race(const Scene& read);
MaybeDiagnosis work_outside_aten(const Scene& read);
MaybeDiagnosis pinned_source(const Scene& read);
MaybeDiagnosis clobbered_memory(const Scene& read);

// The sharper account comes first: a rebound parameter is also stale, and often freed.
inline constexpr auto kOfReads = std::to_array<Rule>({
    unwritten_result,
    rebound_name,
    frozen_index,
    frozen_target,
    frozen_host_scalar,
    escaped_op,
    stream_race,
    other_tensor,
    extra_op,
    rebound_state,
    stale_buffer,
    freed_buffer,
    pinned_source,
    overwritten_result,
    rebound_argument,
    work_outside_aten,
    clobbered_memory,
});

// Of the outputs of ops of different names, or where only one run has a writer.
MaybeDiagnosis other_ops(const Scene& read);

// Of the different outputs of one op, whose inputs do not explain them.
MaybeDiagnosis frozen_setting(const Scene& written);
MaybeDiagnosis frozen_constant(const Scene& written);
MaybeDiagnosis other_draws(const Scene& written);

inline constexpr auto kOfWrites =
    std::to_array<Rule>({frozen_setting, frozen_constant, other_draws});

// Of a parameter's gradient that only one run has.
MaybeDiagnosis replaced_parameter(const Outcome& fault, const Timeline& candidate);
MaybeDiagnosis dropped_grad(const Outcome& fault, const Timeline& candidate);
MaybeDiagnosis changed_requires_grad(const Outcome& fault, const Timeline& candidate);
MaybeDiagnosis unused_parameter(const Outcome& fault, const Timeline& reference,
                                const Timeline& candidate);

// Of any fault that has no other cause.
MaybeDiagnosis only_captured(const Outcome& fault, const Timeline& reference,
                             const Timeline& candidate);

// Of a watched Python number.
MaybeDiagnosis idle_host_state(const Outcome& fault, const Scene& read);

// What the records show without tapes.
MaybeDiagnosis from_records(const Outcome& fault, const Trace& reference, const Trace& candidate);

// Of state that differs: the first setting that an optimizer has otherwise than the reference's.
MaybeDiagnosis other_setting(const Step& reference, const Step& candidate);

// The same, where the difference is still as small as rounding. It counts only the settings that
// mean the same in all optimizers, and only values that no group of the other run has.
MaybeDiagnosis unlike_setting(const Step& reference, const Step& candidate);

// An input of the first step that differs before anything was computed, so not because of the
// start state. Null if there is none.
const Outcome* first_other_input(const Comparison& comparison, const Trace& reference);

// These need no difference.
Diagnosis freed_memory(const FreedUse& freed, const Tape& tape);
std::optional<Finding> frozen_numbers_note(const Tape& tape);

// Of a candidate that gave other values when it ran again, while the reference did not.
Diagnosis unrepeatable(bool on_gpu);

// For the causes above: the fix for an optimizer's frozen setting.
inline constexpr const char* kFrozenRateFix =
    "keep the learning rate in a device tensor, with fused=True; for other settings, update "
    "outside the graph";

// For the causes above: work that only eager does, in a hook.
Diagnosis skipped_hook(const Op& op);

// For the causes above: "model.training was true at the capture and is false now"; or empty.
std::string changed_mode(const Spot& candidate);

// For the causes above: whether the graph reads a buffer from outside that nothing has written
// since its last replay.
bool is_unrefreshed(const Spot& candidate);

}  // namespace gradaudit::causes
