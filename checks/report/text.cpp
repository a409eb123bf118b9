#include "src/text.h"

#include <iomanip>
#include <map>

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
  if (coverage.ranks > 1)
    text +=
        concat(coverage.joins_ranks ? ", joined from " : ", on each of ", coverage.ranks, " ranks");
  if (const Compilation& compilation = coverage.compilation; compilation.graphs > 0) {
    text += concat("; ", counted(compilation.graphs, "compiled graph"), ", ",
                   counted(compilation.graph_breaks, "graph break"), ", ",
                   counted(compilation.skipped_cuda_graphs, "skipped CUDA graph"));
  }
  if (report.sensitivity == 0 && (!report.obstacles.empty() || !report.has_reference)) return text;
  text += "; sensitivity " + (report.sensitivity > 0 ? scientific(report.sensitivity) : "0");
  if (const double bare = coverage.bare_sensitivity.value_or(0); bare > 2 * report.sensitivity &&
                                                                 report.verdict == Verdict::Pass &&
                                                                 report.backend != "eager") {
    text += concat(", and ", scientific(bare), " without probes");
  }
  return text;
}

void add_breaks(Lines& out, const std::vector<GraphBreak>& breaks) {
  constexpr std::size_t kBreaksShown = 5;
  for (const GraphBreak& found : std::span(breaks).first(std::min(breaks.size(), kBreaksShown))) {
    const std::optional<Source>& line = found.source;
    add_line(out, "break",
             concat(line ? concat(line->file, ":", line->line, "   ") : "", found.reason));
  }
  if (breaks.size() > kBreaksShown) {
    add_line(out, "break", concat(breaks.size() - kBreaksShown, " more are in coverage.breaks"));
  }
}

std::string describe(const std::vector<WeakSite>& weakest) {
  constexpr std::size_t kSitesShown = 3;
  std::vector<std::string> texts;
  texts.reserve(weakest.size());
  for (const auto& [site, limit] : weakest)
    texts.push_back(concat(describe(site), " ", scientific(limit)));
  return list_some(texts, kSitesShown);
}

// Each function once, with its widest limit.
std::string describe(const std::vector<CheckedDerivative>& derivatives) {
  constexpr std::size_t kFunctionsShown = 6;
  std::map<std::string, std::pair<std::set<std::string>, double>> functions;
  for (const auto& [function, argument, limit] : derivatives) {
    auto& [arguments, widest] = functions[function];
    arguments.insert(argument);
    widest = std::max(widest, limit);
  }
  std::vector<std::string> texts;
  texts.reserve(functions.size());
  for (const auto& [name, found] : functions) {
    const auto& [arguments, widest] = found;
    const std::string which =
        arguments.size() == 1 ? *arguments.begin() : counted(arguments.size(), "input");
    texts.push_back(concat(name, " (", which, ", within ", percent(widest), ")"));
  }
  return list_some(texts, kFunctionsShown);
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
  if (report.coverage.has_loop) add_line(out, "covered", coverage_of(report));
  add_line(out, "right", describe(report.coverage.derivatives));
  add_breaks(out, report.coverage.compilation.breaks);
  if (report.findings.empty()) add_line(out, "weakest", describe(report.coverage.weakest));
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
