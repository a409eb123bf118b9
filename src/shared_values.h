// One copy of the values for all tensors with the same fingerprint.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "src/dtype.h"
#include "src/fingerprint.h"

namespace gradaudit {

using Values = std::shared_ptr<const std::vector<std::byte>>;

// Such tensors may differ in the signs of zeros, and in the bits of NaNs.
class SharedValues {
 public:
  explicit SharedValues(bool is_on) : is_on_(is_on) {}

  // Calls `copy` unless an earlier result is still in use.
  template <typename Copy>
  Values get(const Fingerprint& fingerprint, DType dtype, std::size_t bytes, Copy copy) {
    const auto make = [&] { return std::make_shared<const std::vector<std::byte>>(copy()); };
    if (!is_on_) return make();
    auto& known = known_[{fingerprint.hash, dtype, bytes}];
    Values values = known.lock();
    if (!values) known = values = make();
    return values;
  }

 private:
  bool is_on_;
  std::map<std::tuple<std::uint64_t, DType, std::size_t>, Values::weak_type> known_;
};

}  // namespace gradaudit
