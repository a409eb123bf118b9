// Makes records from plain numbers.
#pragma once

#include <random>
#include <string>
#include <utility>
#include <vector>

#include "src/cpu/fingerprint.h"
#include "src/record.h"

namespace gradaudit::testing {

using Floats = std::vector<float>;

inline Floats normal(std::size_t count, unsigned seed, float scale = 1) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> draw(0, scale);
  Floats values(count);
  for (float& value : values) value = draw(generator);
  return values;
}

inline Floats scaled(Floats values, float factor) {
  for (float& value : values) value *= factor;
  return values;
}

template <typename T = float>
Record record(std::string name, Kind kind, const std::vector<T>& values, bool keep_values = false) {
  Record made;
  made.site = {std::move(name), kind};
  made.dtype = sizeof(T) == 4 ? DType::Float32 : DType::Float64;
  made.shape = {std::ssize(values)};
  const Shape strides{1};
  const View view{values.data(), made.dtype, made.shape, strides};
  made.fingerprint = cpu::fingerprint(view);
  if (keep_values) made.values = std::make_shared<std::vector<std::byte>>(cpu::copy_values(view));
  return made;
}

template <typename T = float>
Record value(const std::vector<T>& values, bool keep_values = false) {
  return record("x", Kind::Value, values, keep_values);
}

template <typename T = float>
Fingerprint fingerprint(const std::vector<T>& values) {
  return value(values).fingerprint;
}

}  // namespace gradaudit::testing
