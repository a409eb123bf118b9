// Writes gradients as weighted sums of others, by least squares over their sketches.
#pragma once

#include <cstdint>
#include <vector>

#include "src/record.h"

namespace gradaudit {

// Smaller parameters could be fitted by chance.
inline constexpr std::int64_t kFewestElements = 16;

// One parameter's equation: target = sum of weight[i] * terms[i]. A null term is zero.
struct Equation {
  const Record* target = nullptr;
  std::vector<const Record*> terms;
};

struct Fit {
  std::vector<double> weights;
  std::vector<double> errors;   // Standard errors.
  std::vector<bool> ambiguous;  // Other weights would do as well, as when micro-batches repeat.
  double residual = 0;          // What a typical parameter leaves unexplained, over its norm.
  double multiple = 1;          // Of the expected weights, if all must share one.
  // The largest standard error of a weight if the others are known. Terms that are nearly equal
  // leave their own weights open, but not their sum.
  double error_alone = 0;
};

// All equations share the weights. Where the data cannot tell, they stay in the proportions of
// `expected`, which has an entry for each term.
Fit fit_weights(const std::vector<Equation>& equations, const std::vector<double>& expected);

}  // namespace gradaudit
