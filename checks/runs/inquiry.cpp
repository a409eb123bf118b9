#include "checks/runs/inquiry.h"

namespace gradaudit {

RunPlan inquiry_plan(std::optional<Stage> stage) {
  const char* how = stage == Stage::None ? ", uncompiled" : ", without Inductor";
  return {.role = Role::Candidate,
          .purpose = std::string("derivatives and saved tensors") + (stage ? how : ""),
          .stage = stage,
          .inquiry = Inquiry{.is_full = true, .notes_mutations = true}};
}

void expect_inquiries(const Config& config, const Runs& runs) {
  if (!config.has(Check::Gradients)) return;
  runs.expect(inquiry_plan());
  if (capture_of(config.backend.text) == Capture::Compiled) runs.expect(inquiry_plan(Stage::None));
}

bool stands_alone(const Config& config) {
  return config.checks == std::set{Check::Gradients};
}

Baseline lone_baseline(const Config& config, Loops loops, Runs& runs, TracePtr run) {
  const RunPlan plain{.role = Role::Candidate, .inquiry = Inquiry{}};
  Baseline baseline{.loops = loops, .reference_plan = plain, .probed_plan = plain};
  if (run->facts.failure) run = runs.run(baseline.plan(Role::Candidate, "the loop as it is"));
  baseline.reference = baseline.probed.trace = std::move(run);
  baseline.compare(config);
  return baseline;
}

}  // namespace gradaudit
