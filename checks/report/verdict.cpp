#include "checks/report/verdict.h"

#include <algorithm>
#include <iterator>
#include <set>

#include "src/median.h"
#include "src/text.h"

namespace gradaudit {
namespace {

template <typename Item>
void append(std::vector<Item>& to, std::vector<Item> more) {
  std::ranges::move(more, std::back_inserter(to));
}

// One for each cause and site, however many steps or checks have it.
std::vector<Finding> allowed_notes(const Config& config, const std::vector<Finding>& findings) {
  std::vector<Finding> notes;
  std::set<std::pair<std::optional<Cause>, std::optional<Site>>> seen;
  for (const Finding& finding : findings) {
    if (!is_allowed(config, finding) || !seen.emplace(finding.cause, finding.site).second) continue;
    notes.emplace_back(finding).message += " (allowed by the config)";
  }
  return notes;
}

std::vector<Finding> faults(const Config& config, std::vector<Finding> findings) {
  std::vector<Finding> kept;
  for (Finding& finding : findings) {
    if (is_allowed(config, finding)) continue;
    if (kept.empty() || finding.stands_alone) kept.push_back(std::move(finding));
  }
  return kept;
}

std::vector<Obstacle> deepest(std::vector<Obstacle> obstacles) {
  const Obstacle::Sort sort = std::ranges::min(obstacles, {}, &Obstacle::sort).sort;
  std::erase_if(obstacles, [sort](const Obstacle& obstacle) { return obstacle.sort != sort; });
  return obstacles;
}

std::optional<Obstacle> too_blunt(const Config& config, const Survey& survey) {
  const std::string said = "the sensitivity is " + scientific(survey.sensitivity);
  if (survey.sensitivity >= 1) {
    return Obstacle{
        said + ": even a doubled gradient could pass",
        "tighten the tolerance; under auto, compare fewer steps, and seed all that is random"};
  }
  if (!survey.has_measured_limits || survey.sensitivity <= config.detect) return std::nullopt;
  return Obstacle{
      concat(said, ", so an error of ", percent(config.detect), " could pass"),
      "compare fewer steps, or watch the modules themselves; to accept that, raise detect",
      Obstacle::Sort::Sharpness};
}

// A fit of the micro-batches' weights pools all gradients, so it sees more than any one shows.
std::string worth(double sensitivity, double of_gradients, bool joins_ranks) {
  const std::string error = "; an error of " + percent(sensitivity);
  if (sensitivity == of_gradients) return error + " would have shown";
  if (joins_ranks) {
    return concat(error, " in a gradient's scale would have shown, and one of ",
                  percent(of_gradients), " of any other kind");
  }
  return concat(error, " from the micro-batches' weights would have shown, and one of ",
                percent(of_gradients), " in a single gradient");
}

std::string without_reference(const Report& report, bool has_allowed) {
  std::string text = has_allowed ? "no finding but the allowed" : "no fault";
  if (report.coverage.has_loop) text += " in " + counted(report.coverage.steps, "step");
  if (report.coverage.derivatives.empty()) return text;
  return concat(text, "; an error of ", percent(report.sensitivity), " in the scale of ",
                report.coverage.has_loop ? "a custom" : "the", " backward would have shown");
}

}  // namespace

Report decide(const Config& config, Casebook casebook, Survey survey) {
  Report report{std::move(survey)};
  std::ranges::stable_sort(casebook.findings, {}, &Finding::when);
  const std::vector<Finding> allowed = allowed_notes(config, casebook.findings);
  report.findings = faults(config, std::move(casebook.findings));
  report.notes = allowed;
  append(report.notes, std::move(casebook.notes));
  append(report.coverage.not_checked, std::move(casebook.gaps));

  report.coverage.derivatives = std::move(casebook.derivatives);
  for (const CheckedDerivative& checked : report.coverage.derivatives) {
    if (!report.has_reference) report.sensitivity = std::max(report.sensitivity, checked.limit);
  }
  const double of_gradients = report.sensitivity;
  if (!casebook.resolutions.empty()) {
    report.sensitivity = std::min(of_gradients, median(casebook.resolutions));
  }
  if (auto obstacle = too_blunt(config, report)) casebook.obstacles.push_back(std::move(*obstacle));

  if (!report.findings.empty()) {
    report.verdict = Verdict::Fail;
    report.bitwise = false;
    report.summary = report.findings[0].summary;
  } else if (!casebook.obstacles.empty()) {
    report.verdict = Verdict::Inconclusive;
    report.obstacles = deepest(std::move(casebook.obstacles));
    report.summary = report.obstacles[0].sort == Obstacle::Sort::Recording
                         ? "a recording ended early"
                         : "this audit could not have seen a bug";
  } else if (!report.has_reference) {
    report.verdict = Verdict::Pass;
    report.summary = without_reference(report, !allowed.empty());
  } else {
    report.verdict = Verdict::Pass;
    append(report.notes, std::move(casebook.notes_on_a_pass));
    const char* state = report.bitwise ? "equal bit for bit" : "within tolerance";
    report.summary = concat(allowed.empty() ? state : "no finding but the allowed", " in ",
                            counted(report.coverage.steps, "step"));
    if (report.sensitivity > 0)
      report.summary += worth(report.sensitivity, of_gradients, report.coverage.joins_ranks);
  }
  return report;
}

}  // namespace gradaudit
