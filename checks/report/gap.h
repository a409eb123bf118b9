// Something that an audit did not check, and a derivative that it did.
#pragma once

#include <string>
#include <vector>

#include "src/text.h"

namespace gradaudit {

// What a backward gives to one input was found right, within a relative error.
struct CheckedDerivative {
  std::string function;
  std::string argument;
  double limit = 0;
};

struct Gap {
  std::string what;
  std::vector<std::string> names;  // To which it applies, if it is about some.

  [[nodiscard]] std::string in_full() const { return with(join(names, ", ")); }

  [[nodiscard]] std::string in_short() const { return with(list_some(names)); }

 private:
  [[nodiscard]] std::string with(const std::string& list) const {
    return names.empty() ? what : concat(what, ": ", list);
  }
};

}  // namespace gradaudit
