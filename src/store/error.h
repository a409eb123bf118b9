// A trace that cannot be read or written.
#pragma once

#include <stdexcept>

namespace gradaudit {

class TraceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace gradaudit
