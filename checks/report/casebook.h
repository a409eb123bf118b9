// What checks file. They only add to it; verdict.h weighs it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "checks/report/finding.h"
#include "checks/report/gap.h"
#include "src/config/config.h"

namespace gradaudit {

// Why an audit could not have seen a bug.
struct Obstacle {
  // Each may bring about those after it, so a report shows only the first sort that it has.
  enum class Sort : std::uint8_t {
    Recording,   // A stored run ended early.
    Comparison,  // What the runs gave cannot be compared.
    Coverage,    // Too little ran.
    Subject,     // What one check is about did not happen.
    Sharpness,   // All is well, but the limits are wider than `detect`.
  };

  std::string message;
  std::string fix;
  Sort sort = Sort::Coverage;
};

struct Casebook {
  std::vector<Finding> findings;  // In any order, and with those that the config allows.
  std::vector<Finding> notes;
  std::vector<Finding> notes_on_a_pass;
  std::vector<Obstacle> obstacles;
  std::vector<Gap> gaps;
  // The least wrong factor that shows: in each fit of micro-batches' weights, or in each gradient
  // that is joined from ranks.
  std::vector<double> resolutions;
  std::vector<CheckedDerivative> derivatives;
};

bool is_allowed(const Config& config, const Finding& finding);

// The earliest finding that the config does not allow; null if there is none.
const Finding* first_fault(const Config& config, const Casebook& casebook);

}  // namespace gradaudit
