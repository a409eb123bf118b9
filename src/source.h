// A line of the user's code.
#pragma once

#include <string>

namespace gradaudit {

struct Source {
  std::string file;
  int line = 0;
  std::string code;

  bool operator==(const Source&) const = default;
};

}  // namespace gradaudit
