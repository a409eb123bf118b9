// Whether a loop's gradients are right in themselves. docs/gradients.md gives the method.
#include <algorithm>
#include <map>

#include "checks/checks.h"
#include "checks/gradients/derivatives.h"
#include "checks/gradients/mutations.h"
#include "checks/gradients/nonfinite.h"
#include "checks/gradients/updates.h"
#include "checks/runs/inquiry.h"

namespace gradaudit {
namespace {

std::vector<const TriedFunction*> compiled_in(const Trace* run) {
  std::vector<const TriedFunction*> regions;
  if (run == nullptr) return regions;
  for (const TriedFunction& function : run->answers.functions) {
    if (function.is_compiled) regions.push_back(&function);
  }
  return regions;
}

class Gradients {
 public:
  explicit Gradients(Audit& audit) : audit_(audit) {}

  void run(const Trace& own) {
    const bool is_compiled = own.facts.compilation.graphs > 0;
    const RunPlan plan = inquiry_plan(is_compiled ? std::optional(Stage::None) : std::nullopt);
    const TracePtr uncompiled = audit_.uncompiled_inquiry();
    const Trace& plain = uncompiled && !uncompiled->facts.failure ? *uncompiled : own;
    for (const TriedFunction& function : plain.answers.functions) {
      if (!function.is_compiled) file(function);
    }
    file_regions(own);
    for (Finding& finding : find_mutations(audit_.config, audit_.runs, plan, plain))
      casebook_.findings.push_back(std::move(finding));
    run_on_updates(own);
  }

  void run_on_updates(const Trace& own) {
    file_unoptimized(own, casebook_);
    file_lost_updates(own, casebook_);
    if (auto finding = find_nonfinite(own, audit_.explainer()))
      casebook_.findings.push_back(std::move(*finding));
    hand_over();
  }

 private:
  void file(const TriedFunction& function) {
    for (Gap& gap : file_derivatives(audit_.config, function, casebook_))
      gaps_[gap.what].insert(gap.names.begin(), gap.names.end());
  }

  // A `detach` makes a region's backward differ from its derivative, with any compiler.
  void file_regions(const Trace& own) {
    const std::vector<const TriedFunction*> regions = compiled_in(&own);
    TracePtr control;
    for (std::size_t i = 0; i < regions.size(); ++i) {
      if (has_wrong_derivative(*regions[i])) {
        if (!control) control = audit_.runs.run(inquiry_plan(Stage::AotAutograd));
        const std::vector<const TriedFunction*> others = compiled_in(control.get());
        if (others.size() != regions.size() || !others[i]->trouble.empty() ||
            has_wrong_derivative(*others[i])) {
          gaps_["compiled code that stops or bends a gradient also without Inductor"].insert(
              regions[i]->name);
          continue;
        }
      }
      file(*regions[i]);
    }
  }

  void hand_over() {
    Casebook& all = audit_.casebook;
    for (Finding& finding : casebook_.findings) audit_.file(std::move(finding));
    std::ranges::move(casebook_.notes, std::back_inserter(all.notes));
    std::ranges::move(casebook_.gaps, std::back_inserter(all.gaps));
    for (const auto& [what, names] : gaps_)
      all.gaps.push_back({what, {names.begin(), names.end()}});
    all.derivatives = std::move(casebook_.derivatives);
  }

  Audit& audit_;
  Casebook casebook_;
  std::map<std::string, std::set<std::string>> gaps_;
};

}  // namespace

void check_gradients(Audit& audit) {
  audit.baseline();
  const TracePtr own = audit.inquiry();
  if (!own) {
    audit.casebook.obstacles.push_back(
        {"check: gradients has to run a Python loop or script itself",
         "use gradaudit run, or leave that check out"});
  } else if (!own->facts.failure) {
    Gradients(audit).run(*own);
  } else if (const Trace& plain = *audit.baseline().probed.trace; !plain.facts.failure) {
    Gradients(audit).run_on_updates(plain);
    const std::string why = "with hooks on its saved tensors, " + own->facts.failure->message;
    if (stands_alone(audit.config)) {
      audit.casebook.obstacles.push_back({"the loop runs, but " + why, "use another check"});
    } else {
      audit.casebook.gaps.push_back({"custom backwards and saved tensors: " + why});
    }
  }
}

}  // namespace gradaudit
