#include "src/json.h"

#include <filesystem>
#include <functional>

#include "checks/report/report.h"
#include "src/text.h"

namespace gradaudit {
namespace {

constexpr int kFormat = 1;

std::string in_short(const Source& line) {
  return concat(std::filesystem::path(line.file).filename().string(), ":", line.line);
}

Json finding_json(const Finding& finding) {
  Json evidence = finding.evidence;
  if (finding.relative_error) evidence["relative_error"] = number(*finding.relative_error);
  if (finding.reference_repeats) evidence["reference_repeats"] = *finding.reference_repeats;
  if (finding.candidate_repeats) evidence["candidate_repeats"] = *finding.candidate_repeats;
  if (finding.cause == Cause::DifferentInputs) evidence["different_inputs"] = true;
  Json source;
  if (const auto& line = finding.source) {
    source = in_short(*line);
    evidence["source"] = {{"file", line->file}, {"line", line->line}, {"code", line->code}};
  }
  return {{"cause", finding.cause ? Json(name_of(*finding.cause)) : Json()},
          {"step", finding.step ? Json(*finding.step) : Json()},
          {"site", finding.site ? Json(finding.site->name) : Json()},
          {"kind", finding.site ? Json(name_of(finding.site->kind)) : Json()},
          {"rank", finding.rank},
          {"source", source},
          {"message", finding.message},
          {"fix", finding.fix},
          {"evidence", evidence}};
}

Json subject_json(const Subject& subject) {
  const auto known = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  return {{"train", known(subject.train)},
          {"reference", known(subject.reference)},
          {"torch", known(subject.torch)}};
}

template <typename Item, typename Convert>
Json list(const std::vector<Item>& items, const Convert& convert) {
  Json array = Json::array();
  for (const Item& item : items) array.push_back(convert(item));
  return array;
}

}  // namespace

std::string_view name_of(Verdict verdict) {
  if (verdict == Verdict::Pass) return "pass";
  return verdict == Verdict::Fail ? "fail" : "inconclusive";
}

std::string to_json(const Report& report) {
  const Coverage& coverage = report.coverage;
  const auto site_json = [](const Site& site) {
    return Json{{"site", site.name}, {"kind", name_of(site.kind)}};
  };
  const auto weak_json = [&site_json](const WeakSite& weak) {
    Json json = site_json(weak.site);
    json["limit"] = number(weak.limit);
    return json;
  };
  const auto break_json = [](const GraphBreak& found) {
    return Json{{"source", found.source ? Json(in_short(*found.source)) : Json()},
                {"reason", found.reason}};
  };
  const auto derivative_json = [](const CheckedDerivative& checked) {
    return Json{
        {"function", checked.function}, {"argument", checked.argument}, {"limit", checked.limit}};
  };
  const auto obstacle_json = [](const Obstacle& obstacle) {
    return Json{{"message", obstacle.message}, {"fix", obstacle.fix}};
  };
  const Json json = {
      {"format", kFormat},
      {"verdict", name_of(report.verdict)},
      {"summary", report.summary},
      {"subject", subject_json(report.subject)},
      {"check", report.check},
      {"backend", report.backend},
      {"device", report.device},
      {"bitwise", report.bitwise},
      {"sensitivity", report.sensitivity},
      {"findings", list(report.findings, finding_json)},
      {"notes", list(report.notes, finding_json)},
      {"obstacles", list(report.obstacles, obstacle_json)},
      {"coverage",
       {{"steps", coverage.steps},
        {"sites", coverage.sites},
        {"tensors", coverage.tensors},
        {"replays", coverage.replays},
        {"ranks", coverage.ranks},
        {"compiled_graphs", coverage.compilation.graphs},
        {"graph_breaks", coverage.compilation.graph_breaks},
        {"breaks", list(coverage.compilation.breaks, break_json)},
        {"skipped_cuda_graphs", coverage.compilation.skipped_cuda_graphs},
        {"not_checked", list(coverage.not_checked, std::mem_fn(&Gap::in_full))},
        {"weakest", list(coverage.weakest, weak_json)},
        {"derivatives", list(coverage.derivatives, derivative_json)},
        {"bare_sensitivity", coverage.bare_sensitivity ? Json(*coverage.bare_sensitivity) : Json()},
        {"changed", coverage.changed},
        {"one_sided", list(coverage.one_sided, site_json)}}}};
  return dump_json(json, 2);
}

}  // namespace gradaudit
