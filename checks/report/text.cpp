#include "src/text.h"

#include <iomanip>

#include "checks/report/report.h"

namespace gradaudit {
namespace {

constexpr int kLabelWidth = 8;

using Lines = std::vector<Detail>;

void add_line(Lines& out, std::string label, const std::string& text) {
  if (!text.empty()) out.push_back({std::move(label), printable(text)});
}

std::string place_of(const Finding& finding, bool with_rank = false) {
  std::vector<std::string> parts;
  if (with_rank) parts.push_back(concat("rank ", finding.rank));
  if (finding.step) parts.push_back(concat("step ", *finding.step));
  if (finding.site) parts.push_back(describe(*finding.site));
  if (!finding.measure.empty()) parts.push_back(finding.measure);
  return join(parts, ", ");
}

std::string account_of(const Finding& finding) {
  return finding.cause ? concat(name_of(*finding.cause), ": ", finding.message) : finding.message;
}

void add_finding(Lines& out, const Finding& finding, bool first, bool with_rank) {
  add_line(out, first ? "first" : "also", place_of(finding, with_rank));
  add_line(out, "cause", account_of(finding));
  if (const auto& source = finding.source) {
    add_line(out, "where", concat(source->file, ":", source->line, "   ", source->code));
  }
  for (const Detail& detail : finding.details) add_line(out, detail.label, detail.text);
  add_line(out, "fix", finding.fix);
}

std::string describe(const Subject& subject) {
  std::string text = subject.train;
  if (!subject.reference.empty()) text += " against " + subject.reference;
  if (!subject.torch.empty())
    text += concat(text.empty() ? "" : ", ", "with torch ", subject.torch);
  return text;
}

std::string coverage_of(const Report& report) {
  const Coverage& coverage = report.coverage;
  std::string text = concat(counted(coverage.steps, "step"), ", ", counted(coverage.sites, "site"),
                            ", ", counted(coverage.replays, "replay"), " on ", report.device);
  if (coverage.ranks > 1) text += concat(", on each of ", coverage.ranks, " ranks");
  if (const Compilation& compilation = coverage.compilation; compilation.graphs > 0) {
    text += concat("; ", counted(compilation.graphs, "compiled graph"), ", ",
                   counted(compilation.graph_breaks, "graph break"), ", ",
                   counted(compilation.skipped_cuda_graphs, "skipped CUDA graph"));
  }
  if (report.sensitivity > 0) return text + "; sensitivity " + scientific(report.sensitivity);
  return report.obstacles.empty() ? text + "; sensitivity 0" : text;
}

}  // namespace

std::string headline(const Report& report) {
  return printable(concat(report.title, ": ", report.summary));
}

std::vector<Detail> lines_of(const Report& report) {
  Lines out;
  for (const Finding& finding : report.findings) {
    add_finding(out, finding, &finding == report.findings.data(), report.coverage.ranks > 1);
  }
  for (const Obstacle& obstacle : report.obstacles) {
    add_line(out, "because", obstacle.message);
    add_line(out, "fix", obstacle.fix);
  }
  for (const Finding& note : report.notes) {
    const std::string place = place_of(note);
    add_line(out, "note", account_of(note) + (place.empty() ? "" : " [" + place + "]"));
  }
  add_line(out, "audited", describe(report.subject));
  add_line(out, "covered", coverage_of(report));
  for (const Gap& gap : report.coverage.not_checked) add_line(out, "unseen", gap.in_short());
  add_line(out, "changed", join(report.coverage.changed, "; "));
  return out;
}

std::string to_text(const Report& report) {
  std::string out(name_of(report.verdict));
  for (char& letter : out) letter = static_cast<char>(letter - 'a' + 'A');
  out += "  " + headline(report);
  for (const Detail& line : lines_of(report)) {
    out += concat("\n  ", std::left, std::setw(kLabelWidth), line.label, line.text);
  }
  return out;
}

}  // namespace gradaudit
