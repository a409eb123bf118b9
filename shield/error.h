#pragma once

#include <cerrno>
#include <system_error>

namespace gradaudit::shield {

[[noreturn]] inline void fail(int number, const char* what = "") {
  throw std::system_error(number, std::generic_category(), what);
}

template <typename Result>
Result checked(Result result, const char* what = "") {
  if (result < 0) fail(errno, what);
  return result;
}

}  // namespace gradaudit::shield
