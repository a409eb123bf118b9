// Random draws repeat, or are not eager's.
#include "checks/causes/causes.h"
#include "src/text.h"

namespace gradaudit::causes {

MaybeDiagnosis other_draws(const Scene& written) {
  const Spot& spot = written.candidate;
  if (!spot.op().is_random) return {};
  bool repeats = false;
  for (std::size_t at = 0; at < spot.timeline->moments().size(); ++at) {
    const bool again = at != spot.at && spot.timeline->moments()[at].op == &spot.op();
    repeats = repeats || (again && agree({spot.timeline, at, spot.use}, spot));
  }
  return Diagnosis{
      .cause = Cause::Randomness,
      .source = spot.op().source,
      .message = concat(spot.op().name,
                        repeats ? " draws the same numbers on every replay"
                                : " has eager's inputs and arguments, but draws other numbers"),
      .fix =
          spot.moment().bindings == nullptr
              ? "let both runs draw the same numbers in the same order, from generators that are "
                "seeded alike"
              : "seed and restore generators outside the captured code, use the device's default "
                "generator or register yours with the graph, and warm up before the first step",
      .evidence = {{"op", spot.op().name}, {"repeats", repeats}}};
}

}  // namespace gradaudit::causes
