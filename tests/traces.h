// Makes the traces of a small training loop, audits them, and puts reports in a few words.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <stdexcept>

#include "checks/audit.h"
#include "src/config/reader.h"
#include "src/text.h"
#include "tests/records.h"

namespace gradaudit::testing {

inline const Site kInput{"fc", Kind::Input};
inline const Site kValue{"fc", Kind::Value};
inline const Site kGrad{"fc", Kind::Grad};
inline const Site kFinalGrad{"w", Kind::FinalGrad};
inline const Site kState{"w", Kind::State};

inline constexpr Loops kTwoLoops{.has_other_reference = true};

// `settings` are the entries of a YAML mapping.
inline Config config_of(const std::string& settings) {
  Config config;
  read_settings("{" + settings + "}", "test", config);
  return config;
}

// Four steps of a module "fc" and parameters "w" and "v". Every record keeps its values.
inline Trace training(Role role = Role::Reference) {
  Trace trace;
  trace.facts = {.backend = "replay",
                 .device = "cpu",
                 .watched = true,
                 .names = {"fc", "v", "w"},
                 .optimized = {"v", "w"},
                 .captures = true};
  if (role != Role::Reference) {
    trace.facts.replays = {2};
    trace.facts.replay_steps = {2, 3};
  }
  unsigned seed = 0;
  const auto add = [&seed](std::vector<Record>& to, const char* name,
                           const std::vector<Kind>& kinds) {
    const Floats values = normal(32, ++seed);
    for (const Kind kind : kinds) to.push_back(record(name, kind, values, true));
  };
  for (const char* name : {"w", "v"}) add(trace.start, name, {Kind::State});
  for (int step = 0; step < 4; ++step) {
    std::vector<Record>& records = trace.steps.emplace_back(Step{step}).records;
    for (const Kind kind : {Kind::Input, Kind::Value, Kind::Grad}) add(records, "fc", {kind});
    for (const char* name : {"w", "v"}) {
      add(records, name, {Kind::ParamGrad, Kind::AccumulatedGrad, Kind::FinalGrad});
    }
    for (const char* name : {"w", "v"}) add(records, name, {Kind::State});
  }
  return trace;
}

inline Record& at(Trace& trace, int step, const Site& site) {
  for (Record& one : trace.steps.at(step).records) {
    if (one.site == site) return one;
  }
  throw std::out_of_range("no record of " + describe(site));
}

// For a record that keeps its values.
inline void scale(Record& one, float factor) {
  std::vector<double> values(element_count(one.shape));
  Values(one).decode(0, values);
  const Record made = value(scaled({values.begin(), values.end()}, factor), true);
  one.fingerprint = made.fingerprint;
  one.values = made.values;
}

inline void scale_steps(Trace& trace, float factor) {
  for (Step& step : trace.steps) {
    for (Record& one : step.records) scale(one, factor);
  }
}

// Those of one name, or of one kind of it.
inline void drop(Step& step, const std::string& name, std::optional<Kind> kind = {}) {
  std::erase_if(step.records, [&](const Record& one) {
    return one.site.name == name && one.site.kind == kind.value_or(one.site.kind);
  });
}

// Leaves what a run of that plan would record.
inline Trace as_planned(const RunPlan& plan, Trace trace) {
  std::erase_if(trace.steps, [&plan](const Step& step) {
    return step.index > plan.last_step.value_or(step.index);
  });
  for (Step& step : trace.steps) {
    std::erase_if(step.records, [&plan](const Record& one) {
      const Kind kind = one.site.kind;
      return plan.role == Role::Bare && kind != Kind::State && kind != Kind::SurvivingGrad;
    });
    for (Record& one : step.records) {
      if (!plan.keep.contains(one.site)) one.values.reset();
    }
  }
  return trace;
}

// How a run departs from `training`.
using Change = std::function<void(const RunPlan&, Trace&)>;

inline Change in_candidate(std::function<void(Trace&)> change) {
  return [change = std::move(change)](const RunPlan& plan, Trace& trace) {
    if (plan.role != Role::Reference) change(trace);
  };
}

inline Runner runner_of(Change change) {
  return [change = std::move(change)](const RunPlan& plan) {
    Trace trace = training(plan.role);
    change(plan, trace);
    return as_planned(plan, std::move(trace));
  };
}

inline Report audit_of(const std::string& settings, Change change, Loops loops = {}) {
  return audit(config_of(settings), runner_of(std::move(change)), loops);
}

// "wrong_update in 2 at w (state)" for each that has a cause.
inline std::string gist(const std::vector<Finding>& findings) {
  std::vector<std::string> texts;
  for (const Finding& finding : findings) {
    if (!finding.cause) continue;
    texts.push_back(concat(name_of(*finding.cause),
                           finding.step ? concat(" in ", *finding.step) : "",
                           finding.site ? " at " + describe(*finding.site) : ""));
  }
  return join(texts, "; ");
}

// The findings, or else the verdict.
inline std::string gist(const Report& report) {
  return report.verdict == Verdict::Fail ? gist(report.findings)
                                         : std::string(name_of(report.verdict));
}

inline ::testing::AssertionResult has(const std::string& text, std::string_view part) {
  return ::testing::AssertionResult(text.find(part) != std::string::npos) << text;
}

// The messages of notes or obstacles.
template <typename Item>
std::string messages(const std::vector<Item>& items) {
  std::string text;
  for (const Item& item : items) text += item.message + "\n";
  return text;
}

inline std::string gaps(const Coverage& coverage) {
  std::vector<std::string> lines;
  std::ranges::transform(coverage.not_checked, std::back_inserter(lines), &Gap::in_full);
  return join(lines, "\n");
}

inline std::string gaps(const Report& report) {
  return gaps(report.coverage);
}

inline ::testing::AssertionResult is_inconclusive(const Report& report, std::string_view reason) {
  const bool holds = report.verdict == Verdict::Inconclusive &&
                     messages(report.obstacles).find(reason) != std::string::npos;
  return ::testing::AssertionResult(holds) << to_text(report);
}

}  // namespace gradaudit::testing
