#include "checks/compare/pooling.h"

#include "tests/traces.h"

namespace gradaudit::testing {
namespace {

// Each letter is a call of "fc": t with a gradient, e without.
int calls_pooled(std::string_view calls) {
  Step step;
  for (const char call : calls) {
    step.records.push_back(record("fc", Kind::Input, normal(8, 1)));
    step.records.push_back(record("fc", Kind::Value, normal(8, 2)));
    step.records.back().requires_grad = call == 't';
  }
  const std::map<Site, Pooled> sites = pool(step);
  EXPECT_EQ(sites.at(kInput).records, sites.at(kValue).records);
  return sites.at(kValue).records;
}

TEST(Pooling, AnEvaluationIsNoMicroBatch) {
  EXPECT_EQ(calls_pooled("tt"), 2);
  EXPECT_EQ(calls_pooled("etete"), 2);
}

TEST(Pooling, EveryCallOfAFrozenModuleCounts) {
  EXPECT_EQ(calls_pooled("eee"), 3);
}

}  // namespace
}  // namespace gradaudit::testing
