// Something that an audit did not check.
#pragma once

#include <string>
#include <vector>

#include "src/text.h"

namespace gradaudit {

struct Gap {
  std::string what;
  std::vector<std::string> names;  // To which it applies, if it is about some.

  [[nodiscard]] std::string in_full() const { return with(join(names, ", ")); }

  [[nodiscard]] std::string in_short() const {
    constexpr std::size_t kNamesShown = 4;
    return with(list_some(names, kNamesShown));
  }

 private:
  [[nodiscard]] std::string with(const std::string& list) const {
    return names.empty() ? what : concat(what, ": ", list);
  }
};

}  // namespace gradaudit
