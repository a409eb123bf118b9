#include "checks/compare/trials.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

namespace gradaudit {
namespace {

using Ruling = Weighed::Ruling;

constexpr double kFloor = 0.002;

// The forward changes by 1 in each, and the steps are large and small in turn.
std::vector<Trial> claiming(const std::vector<double>& claims, double noise = 1e-4) {
  std::vector<Trial> trials;
  trials.reserve(claims.size());
  for (const double claim : claims)
    trials.push_back({claim, 1, noise, 0, trials.size() % 2 == 0 ? 0.04 : 0.02});
  return trials;
}

Ruling ruling_of(const std::vector<Trial>& trials) {
  return weigh_trials(trials, kFloor).ruling;
}

TEST(Trials, NoneShowNothing) {
  EXPECT_TRUE(std::isinf(weigh_trials({}, kFloor).limit));
}

TEST(Trials, MoreOfThemNarrowTheLimit) {
  EXPECT_NEAR(weigh_trials(claiming({1}, 0.01), kFloor).limit, kFloor + 0.045, 1e-9);
  EXPECT_NEAR(weigh_trials(claiming({1, 1, 1, 1}, 0.01), kFloor).limit, kFloor + 0.0225, 1e-9);
}

TEST(Trials, AnErrorStandsOnlyOnceFourShowIt) {
  EXPECT_EQ(ruling_of(claiming({1.001})), Ruling::Agrees);
  EXPECT_EQ(ruling_of(claiming({1.02, 1.02, 1.02})), Ruling::Doubtful);
  const Weighed weighed = weigh_trials(claiming({1.02, 1.02, 1.02, 1.02}), kFloor);
  EXPECT_EQ(weighed.ruling, Ruling::Wrong);
  EXPECT_NEAR(weighed.factor, 1.02, 1e-9);
}

TEST(Trials, TheSignOfAChangeDoesNotMatter) {
  std::vector<Trial> trials = claiming({1.02, 1.02, 1.02, 1.02});
  trials[1].claimed *= -1;
  trials[1].observed *= -1;
  EXPECT_NEAR(weigh_trials(trials, kFloor).factor, 1.02, 1e-9);
}

TEST(Trials, ErrorsOfEitherSignDoNotCancel) {
  EXPECT_EQ(ruling_of(claiming({1.3, 1.3, 0.7, 0.7})), Ruling::Wrong);
}

TEST(Trials, AFewThatAgreeByChanceDoNotHideAnError) {
  EXPECT_EQ(ruling_of(claiming({1.1, 0.9, 1, 1.1, 0.9, 1, 0.9, 1.1})), Ruling::Wrong);
}

TEST(Trials, WhatShrinksWithTheStepIsCurvature) {
  EXPECT_EQ(ruling_of(claiming({1.08, 1.02, 1.08, 1.02})), Ruling::Erratic);
}

TEST(Trials, OneOutlierOnlyWidensTheLimit) {
  const Weighed weighed = weigh_trials(claiming({1, 1.2, 1, 1}), kFloor);
  EXPECT_EQ(weighed.ruling, Ruling::Agrees);
  EXPECT_GT(weighed.limit, 0.1);
}

}  // namespace
}  // namespace gradaudit
