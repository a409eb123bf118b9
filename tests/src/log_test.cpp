#include "src/log.h"

#include <gtest/gtest.h>

#include <thread>

#include "tests/records.h"

namespace gradaudit::testing {
namespace {

void on_two_threads(std::int64_t count, const cpu::Work& work) {
  const std::jthread other(work, 0, count / 2);
  work(count / 2, count);
}

// `make sanitize-cpu` runs this under ThreadSanitizer.
TEST(Log, LosesNothingBetweenThreadsAndKeepsEachOnesOrder) {
  constexpr int kThreads = 4;
  constexpr std::int64_t kEach = 100;
  const Floats values = normal(kEach * 1500, 0);
  Log log({}, on_two_threads);
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&, thread] {
      const Shape strides{1};
      for (std::int64_t i = 1; i <= kEach; ++i) {
        const Shape shape{i * 1500};
        log.append({.site = {std::to_string(thread)},
                    .view = {values.data(), DType::Float32, shape, strides}});
      }
    });
  }
  const std::uint64_t whole = fingerprint(values).hash;
  std::map<std::string, std::int64_t> seen;
  for (int total = 0; total < kThreads * kEach; std::this_thread::yield()) {
    for (const Record& record : log.read(nullptr).records) {
      ++total;
      const std::int64_t count = ++seen[record.site.name];
      EXPECT_EQ(record.shape[0], count * 1500);
      EXPECT_EQ(record.fingerprint.hash == whole, count == kEach);
    }
  }
}

}  // namespace
}  // namespace gradaudit::testing
