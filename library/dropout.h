// Finds the dropout in a C++ loop.
#pragma once

#include <cstdint>
#include <vector>

namespace gradaudit {

// Lists the rate of each call of dropout on this thread while it lives. It changes no call.
class DropoutSearch {
 public:
  explicit DropoutSearch(std::vector<double>& rates);
  ~DropoutSearch();
  DropoutSearch(const DropoutSearch&) = delete;
  DropoutSearch& operator=(const DropoutSearch&) = delete;

 private:
  std::uint64_t callback_;
};

}  // namespace gradaudit
