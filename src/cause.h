// The names of the causes that findings carry and configs allow.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace gradaudit {

enum class Cause : std::uint8_t {
  NotCapturable,
  StartState,
  StaleInput,
  FrozenScalar,
  FrozenBranch,
  ReboundTensor,
  FreedTensor,
  OverwrittenBuffer,
  UncapturedWork,
  NotReplayed,
  DifferentInputs,
  Randomness,
  Nondeterministic,
  GradMissing,
  GradNotZeroed,
  MicroBatchLost,
  MicroBatchWeights,
  GradScaled,
  GradModified,
  BatchStatistics,
  RanksDisagree,
  NotReduced,
  WrongShard,
  WrongDerivative,
  SavedTensorChanged,
  WrongRecompute,
  NotOptimized,
  UpdateLost,
  Nonfinite,
  WrongForward,
  WrongBackward,
  WrongUpdate,
};

// In the order of the enum.
inline constexpr auto kCauseNames = std::to_array<std::string_view>({
    "not_capturable",       "start_state",         "stale_input",
    "frozen_scalar",        "frozen_branch",       "rebound_tensor",
    "freed_tensor",         "overwritten_buffer",  "uncaptured_work",
    "not_replayed",         "different_inputs",    "randomness",
    "nondeterministic",     "grad_missing",        "grad_not_zeroed",
    "micro_batch_lost",     "micro_batch_weights", "grad_scaled",
    "grad_modified",        "batch_statistics",    "ranks_disagree",
    "not_reduced",          "wrong_shard",         "wrong_derivative",
    "saved_tensor_changed", "wrong_recompute",     "not_optimized",
    "update_lost",          "nonfinite",           "wrong_forward",
    "wrong_backward",       "wrong_update",
});
static_assert(kCauseNames.size() == static_cast<std::size_t>(Cause::WrongUpdate) + 1);

inline std::string_view name_of(Cause cause) {
  return kCauseNames.at(static_cast<std::size_t>(cause));
}

}  // namespace gradaudit
