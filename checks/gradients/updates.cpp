#include "checks/gradients/updates.h"

#include <algorithm>
#include <map>

#include "checks/compare/steps.h"
#include "src/text.h"

namespace gradaudit {
namespace {

using Names = std::vector<std::string>;

struct Parameter {
  std::string name;
  const Shape* shape = nullptr;
  bool gets_gradient = false;
  bool moves = false;
  bool is_held = false;  // By an optimizer.
  bool is_in_a_model = false;
};

// And all other state, in the order in which it is read.
std::vector<Parameter> parameters_of(const Trace& run) {
  std::set<std::string_view> with_gradient;
  std::set<std::string_view> moved;
  for (const Step& step : run.steps) {
    moved.merge(moved_in(run, step));
    for (const Record& record : step.records) {
      if (is_parameter_gradient(record.site.kind)) with_gradient.insert(record.site.name);
    }
  }
  std::vector<Parameter> parameters;
  for (const Record& record : run.steps.back().records) {
    const std::string& name = record.site.name;
    if (record.site.kind != Kind::State || !record.requires_grad) continue;
    const auto has_it = [&name](const auto& model) { return model.second.contains(name); };
    // State that was first seen in a step has not moved for that.
    const auto first = std::ranges::find_if(run.steps, [&record](const Step& step) {
      return std::ranges::count(step.records, record.site, &Record::site) > 0;
    });
    const bool is_new = std::ranges::count(run.start, record.site, &Record::site) == 0;
    const bool moves =
        is_new ? std::ranges::find(first->records, record.site, &Record::site)->fingerprint.hash !=
                     record.fingerprint.hash
               : moved.contains(name);
    parameters.push_back({name, &record.shape, with_gradient.contains(name), moves,
                          run.facts.optimized.contains(name),
                          std::ranges::any_of(run.facts.models, has_it)});
  }
  return parameters;
}

Names names_of(const std::vector<const Parameter*>& parameters) {
  Names names;
  names.reserve(parameters.size());
  for (const Parameter* parameter : parameters) names.push_back(parameter->name);
  return names;
}

Finding not_optimized(const Trace& run, const Names& stranded) {
  const auto line = run.answers.replacements.find(stranded[0]);
  const std::optional<Update>& update = run.steps[0].update;
  Finding finding{.cause = Cause::NotOptimized,
                  .step = run.steps[0].index,
                  .site = Site{stranded[0], Kind::State},
                  .place = {Place::Part::End},
                  .summary = counted(stranded.size(), "parameter") + " never learn" +
                             (stranded.size() == 1 ? "s" : ""),
                  .message = "an optimizer holds parameters that the model no longer uses, and " +
                             list_some(stranded) + " never move",
                  .fix = "make the optimizer after the model has its final layers",
                  .evidence = {{"parameters", stranded}},
                  .stands_alone = true};
  if (stranded.size() == 1) finding.message += 's';
  if (line != run.answers.replacements.end()) {
    finding.source = line->second;
  } else if (update) {
    finding.source = update->source;
  }
  return finding;
}

}  // namespace

void file_unoptimized(const Trace& run, Casebook& casebook) {
  if (run.steps.empty() || run.facts.optimized.empty()) return;
  const std::vector<Parameter> all = parameters_of(run);
  std::vector<const Parameter*> idle;      // An optimizer holds them, and they get no gradient.
  std::vector<const Parameter*> stranded;  // The other way round.
  bool any_learns = false;
  for (const Parameter& parameter : all) {
    if (parameter.is_held && !parameter.gets_gradient && !parameter.moves)
      idle.push_back(&parameter);
    if (!parameter.is_held && parameter.gets_gradient && !parameter.moves &&
        parameter.is_in_a_model)
      stranded.push_back(&parameter);
    any_learns = any_learns || (parameter.is_held && parameter.gets_gradient);
  }
  // Either the old ones have left every model, or all are in a copy that is not used.
  const bool has_orphans = std::ranges::any_of(idle, [&](const Parameter* old) {
    const auto has_its_shape = [old](const Parameter* one) { return *one->shape == *old->shape; };
    return !old->is_in_a_model || (!any_learns && std::ranges::any_of(stranded, has_its_shape));
  });
  if (has_orphans && !stranded.empty()) {
    std::ranges::stable_partition(stranded, [&run](const Parameter* one) {
      return run.answers.replacements.contains(one->name);
    });
    casebook.findings.push_back(not_optimized(run, names_of(stranded)));
    return;
  }
  const auto note = [&casebook](const char* what, const Names& names) {
    if (names.empty()) return;
    casebook.notes.push_back(
        {.message = concat(what, list_some(names)), .evidence = {{"parameters", names}}});
  };
  note("these parameters get gradients, and no optimizer moves them: ", names_of(stranded));
  note("these parameters are in an optimizer, and get no gradient: ", names_of(idle));
}

void file_lost_updates(const Trace& run, Casebook& casebook) {
  if (const std::set<std::string>& others = run.answers.other_optimizers; !others.empty()) {
    casebook.gaps.push_back({"what rounding takes from the 16-bit updates of these optimizers",
                             {others.begin(), others.end()}});
  }
  std::map<std::string, std::vector<const KeptUpdate*>> of_each;
  for (const KeptUpdate& update : run.answers.updates) of_each[update.name].push_back(&update);
  Names names;
  const KeptUpdate* worst = nullptr;
  bool is_warming_up = false;
  for (const auto& [name, updates] : of_each) {
    const KeptUpdate* best = std::ranges::max(updates, {}, &KeptUpdate::share);
    if (best->share >= kLeastKeptShare) continue;
    names.push_back(name);
    is_warming_up = is_warming_up || updates.back()->rate > updates.front()->rate;
    if (worst == nullptr || best->share < worst->share) worst = best;
  }
  if (worst == nullptr) return;
  const Step* step = run.find_step(worst->step);
  Finding finding{
      .step = worst->step,
      .site = Site{worst->name, Kind::State},
      .source = step != nullptr && step->update ? step->update->source : std::nullopt,
      .place = {Place::Part::End},
      .summary = "rounding takes most of the update of " + counted(names.size(), "parameter"),
      .message = concat("its type rounds ", percent(1 - std::max(worst->share, 0.0)),
                        " of this parameter's update away"),
      .fix =
          "keep the weights in float32 and use autocast, or take an optimizer with master "
          "weights or stochastic rounding",
      .evidence = {{"lost", number(1 - worst->share)}, {"parameters", names}},
      .details = {{"all", list_some(names)}},
      .stands_alone = true};
  if (is_warming_up) {
    finding.message += ", while the learning rate is still rising";
    casebook.notes.push_back(std::move(finding));
  } else {
    finding.cause = Cause::UpdateLost;
    casebook.findings.push_back(std::move(finding));
  }
}

}  // namespace gradaudit
