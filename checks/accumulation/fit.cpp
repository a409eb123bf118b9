#include "checks/accumulation/fit.h"

#include <Eigen/Core>
#include <Eigen/Eigenvalues>
#include <algorithm>
#include <cmath>

#include "src/median.h"

namespace gradaudit {
namespace {

using Eigen::MatrixXd;
using Eigen::VectorXd;

constexpr double kLeastNoise = 1e-7;
constexpr int kReweightings = 4;

// One parameter, in units of its own size.
struct Block {
  MatrixXd terms;
  VectorXd target;
  MatrixXd gram;
  double rows = 0;   // Buckets that its elements can fill.
  double noise = 1;  // The norm of its residual.
};

VectorXd sketch_of(const Record* record) {
  if (record == nullptr) return VectorXd::Zero(kBuckets);
  const Sketch sketch = record->fingerprint.whole_sketch();
  return Eigen::Map<const VectorXd>(sketch.data(), kBuckets);
}

std::vector<Block> blocks_of(const std::vector<Equation>& equations) {
  const auto size = [](const Equation& equation) { return element_count(equation.target->shape); };
  const bool any_large = std::ranges::any_of(
      equations, [&](const Equation& one) { return size(one) >= kFewestElements; });
  std::vector<Block> blocks;
  for (const Equation& equation : equations) {
    if (any_large && size(equation) < kFewestElements) continue;
    Block block{MatrixXd(kBuckets, equation.terms.size()), sketch_of(equation.target)};
    for (Eigen::Index i = 0; i < block.terms.cols(); ++i)
      block.terms.col(i) = sketch_of(equation.terms[i]);
    const double unit = block.target.stableNorm();
    if (unit == 0 || !std::isfinite(unit) || !block.terms.allFinite()) continue;
    block.terms /= unit;
    block.target /= unit;
    block.gram = block.terms.transpose().lazyProduct(block.terms);
    block.rows = static_cast<double>(std::min<std::int64_t>(size(equation), kBuckets));
    blocks.push_back(std::move(block));
  }
  return blocks;
}

double median_noise(const std::vector<Block>& blocks) {
  std::vector<double> noises;
  noises.reserve(blocks.size());
  for (const Block& block : blocks) noises.push_back(block.noise);
  return median(std::move(noises));
}

// One round of weighted least squares, for the departure from the best multiple of `expected`.
void solve(const std::vector<Block>& blocks, const VectorXd& expected, double noise, Fit& fit) {
  const Eigen::Index count = expected.size();
  MatrixXd gram = MatrixXd::Zero(count, count);
  VectorXd moments = VectorXd::Zero(count);
  double rows = 0;
  for (const Block& block : blocks) {
    const double trust = block.rows / (block.noise * block.noise);
    gram += trust * block.gram;
    moments += trust * block.terms.transpose().lazyProduct(block.target);
    rows += block.rows;
  }
  const double along = expected.dot(gram.lazyProduct(expected));
  fit.multiple = along > 0 ? expected.dot(moments) / along : 1;
  const VectorXd start = expected * fit.multiple;
  const VectorXd scale =
      gram.diagonal().unaryExpr([](double x) { return x > 0 ? 1 / std::sqrt(x) : 0; });
  const Eigen::SelfAdjointEigenSolver<MatrixXd> solver(scale.asDiagonal() * gram *
                                                       scale.asDiagonal());
  const VectorXd rest = scale.cwiseProduct(moments - gram.lazyProduct(start));

  VectorXd departure = VectorXd::Zero(count);
  VectorXd variance = VectorXd::Zero(count);
  VectorXd unknown = VectorXd::Zero(count);
  const double faintest = std::clamp(4 * noise * noise, 1e-11, 1e-2);
  for (Eigen::Index i = 0; i < count; ++i) {
    const double strength = solver.eigenvalues()[i];
    const VectorXd direction = solver.eigenvectors().col(i);
    if (strength < faintest) {
      unknown += direction.cwiseAbs2();
    } else {
      departure += direction * (direction.dot(rest) / strength);
      variance += direction.cwiseAbs2() / strength;
    }
  }
  // Parameters share their rounding errors, so together they count as no more than one sketch.
  const double freedom =
      std::max(std::min<double>(rows, kBuckets) - static_cast<double>(count), 8.0);
  fit.error_alone = scale.maxCoeff() * std::sqrt(rows / freedom);
  for (Eigen::Index i = 0; i < count; ++i) {
    fit.weights[i] = start[i] + scale[i] * departure[i];
    fit.errors[i] = scale[i] * std::sqrt(variance[i] * rows / freedom);
    fit.ambiguous[i] = unknown[i] > 0.05;
  }
}

}  // namespace

Fit fit_weights(const std::vector<Equation>& equations, const std::vector<double>& expected) {
  const auto count = static_cast<Eigen::Index>(expected.size());
  Fit fit{expected, std::vector<double>(count), std::vector<bool>(count, true), INFINITY};
  std::vector<Block> blocks = blocks_of(equations);
  if (blocks.empty()) return fit;
  // Each parameter is trusted as far as the last round explained it.
  for (int round = 0; round < kReweightings; ++round) {
    solve(blocks, Eigen::Map<const VectorXd>(expected.data(), count), round == 0 ? 0 : fit.residual,
          fit);
    const Eigen::Map<const VectorXd> weights(fit.weights.data(), count);
    for (Block& block : blocks) {
      block.noise = std::max((block.target - block.terms.lazyProduct(weights)).norm(), kLeastNoise);
    }
    fit.residual = median_noise(blocks);
  }
  return fit;
}

}  // namespace gradaudit
