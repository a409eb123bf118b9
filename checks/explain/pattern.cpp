#include "checks/explain/pattern.h"

#include <cmath>
#include <iomanip>

#include "src/text.h"

namespace gradaudit {
namespace {

constexpr std::size_t kIndicesShown = 6;

struct Part {
  const char* pattern;
  const char* noun;
  const Outliers* outliers = nullptr;
};

// The smallest part of the tensor that holds all of the fault, if any does.
std::optional<Part> wrong_part(const LocalJudgement& judgement) {
  // A lost row may have been mostly zeros, and is still better told as a row.
  constexpr double kLeastFill = 0.125;
  const Measurement& measured = judgement.measured;
  std::optional<Part> best;
  double smallest = 0.5;
  for (const Part& part :
       {Part{"rows", "row", &measured.rows}, Part{"columns", "column", &measured.columns},
        Part{"elements", "element", &measured.elements}}) {
    const Outliers& outliers = *part.outliers;
    if (outliers.count == 0 || outliers.rest > judgement.limits.error) continue;
    const bool is_finer = best && part.outliers == &measured.elements;
    if (outliers.share > (is_finer ? kLeastFill : 1) * smallest) continue;
    best = part;
    smallest = outliers.share;
  }
  return best;
}

std::string describe(const Part& part, double blur) {
  const Outliers& outliers = *part.outliers;
  return concat(name_indices(part.noun, outliers.indices, outliers.count),
                outliers.count == 1 ? " is " : " are ",
                outliers.factor ? in_words(*outliers.factor, blur) : "wrong");
}

}  // namespace

std::string in_words(double factor, double blur) {
  if (std::fabs(factor) <= blur) return "zero";
  if (std::fabs(factor + 1) <= blur) return "negated";
  if (factor > 0.55 && factor < 1.45) {
    return concat(std::setprecision(2), 100 * std::fabs(factor - 1), "% too ",
                  factor > 1 ? "large" : "small");
  }
  return concat(std::setprecision(3), factor, " times the right value");
}

std::string name_indices(const std::string& noun, const std::vector<std::int64_t>& indices,
                         std::int64_t count) {
  std::vector<std::string> shown;
  for (const std::int64_t index : indices) {
    if (shown.size() < kIndicesShown) shown.push_back(concat(index));
  }
  std::string which = join(shown, ", ");
  if (count > 2 && std::ssize(indices) == count && indices.back() - indices.front() + 1 == count) {
    which = concat(indices.front(), " to ", indices.back());
  } else if (count > std::ssize(shown)) {
    which += concat(" and ", count - std::ssize(shown), " more");
  }
  return concat(noun, count == 1 ? " " : "s ", which);
}

void add_pattern(const LocalJudgement& judgement, Finding& finding) {
  constexpr double kBlur = 0.02;  // Of a factor, within which it is called 0 or -1.
  const Measurement& measured = judgement.measured;
  std::string words = "the error is spread over the tensor";
  finding.evidence["pattern"] = "spread";
  const std::optional<Part> part = wrong_part(judgement);
  if (part) {
    finding.evidence["pattern"] = part->pattern;
    finding.evidence["indices"] = part->outliers->indices;
    words = describe(*part, kBlur);
  } else if (is_scaled(judgement)) {
    const double factor = 1 + measured.candidate.scale;
    finding.evidence["pattern"] = "scale";
    finding.evidence["factor"] = number(factor);
    // An update is a small difference of large numbers, and so less exact.
    words = measured.is_of_change ? concat("its update is ", in_words(factor, 1e-3))
                                  : concat("it is ", in_words(factor, 1e-6));
  }
  finding.details.insert(finding.details.begin(), {"pattern", words});
}

}  // namespace gradaudit
