// Structs as plain bytes, for another process of the same build. A trace may hold hundreds of
// megabytes, which JSON and CBOR would read byte by byte.
#pragma once

#include <cstring>
#include <ranges>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "src/fingerprint.h"
#include "src/store/fields.h"

// Gives `members_of(value, visit)`. It does not compile unless it names all members.
// NOLINTNEXTLINE(cppcoreguidelines-macro-usage): only a macro can name them once.
#define GRADAUDIT_MEMBERS(Struct, ...)                          \
  template <typename Value, typename Visit>                     \
    requires std::is_same_v<std::remove_const_t<Value>, Struct> \
  void members_of(Value& value, Visit& visit) {                 \
    auto& [__VA_ARGS__] = value;                                \
    visit(__VA_ARGS__);                                         \
  }

namespace gradaudit::store {

template <typename Value>
concept Number = std::is_arithmetic_v<Value> || std::is_enum_v<Value>;

template <typename Value>
concept Numbers = std::ranges::contiguous_range<Value> && Number<std::ranges::range_value_t<Value>>;

template <typename Value>
concept Pointer = requires { typename Value::element_type; };

class Packer {
 public:
  // It borrows their sketches.
  template <typename... Values>
  void operator()(const Values&... values) {
    (add(values), ...);
  }

  std::string bytes;

 private:
  template <typename Value>
  void add(const Value& value) {
    if constexpr (Number<Value>) {
      bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else if constexpr (Optional<Value> || Pointer<Value>) {
      add(static_cast<bool>(value));
      if (value) add(*value);
    } else if constexpr (PairLike<Value>) {
      (*this)(value.first, value.second);
    } else if constexpr (Numbers<Value>) {
      add(value.size());
      bytes.append(reinterpret_cast<const char*>(value.data()), value.size() * sizeof value[0]);
    } else if constexpr (std::ranges::range<Value>) {
      add(value.size());
      for (const auto& item : value) add(item);
    } else {
      members_of(value, *this);
    }
  }

  // A tensor is often seen several times, and its sketch goes only once.
  void add(const SharedSketch& sketch) {
    const std::string_view sums(reinterpret_cast<const char*>((*sketch).data()), sizeof(Sketch));
    const auto [known, is_new] = sketches_.try_emplace(sums, sketches_.size());
    add(known->second);
    if (is_new) bytes += sums;
  }

  std::unordered_map<std::string_view, std::size_t> sketches_;
};

class Unpacker {
 public:
  explicit Unpacker(std::string_view bytes) : rest_(bytes) {}

  // Into values that are empty. Throws a TraceError if the bytes end early.
  template <typename... Values>
  void operator()(Values&... values) {
    (fill(values), ...);
  }

  template <typename Value>
  Value take() {
    Value value{};
    fill(value);
    return value;
  }

 private:
  void copy(void* to, std::size_t size) {
    require(size <= rest_.size(), "it ends early");
    if (size > 0) std::memcpy(to, rest_.data(), size);
    rest_.remove_prefix(size);
  }

  std::size_t take_count() {
    const auto count = take<std::size_t>();
    require(count <= rest_.size(), "it ends early");
    return count;
  }

  template <typename Value>
  void fill(Value& value) {
    if constexpr (Number<Value>) {
      copy(&value, sizeof value);
    } else if constexpr (Optional<Value>) {
      if (take<bool>()) value = take<typename Value::value_type>();
    } else if constexpr (Pointer<Value>) {
      using Pointee = std::remove_const_t<typename Value::element_type>;
      if (take<bool>()) value = std::make_shared<Pointee>(take<Pointee>());
    } else if constexpr (PairLike<Value>) {
      (*this)(value.first, value.second);
    } else if constexpr (Numbers<Value>) {
      value.resize(take_count());
      copy(value.data(), value.size() * sizeof value[0]);
    } else if constexpr (MapLike<Value>) {
      using Entry = std::pair<typename Value::key_type, typename Value::mapped_type>;
      for (std::size_t n = take_count(); n > 0; --n) value.insert(value.end(), take<Entry>());
    } else if constexpr (std::ranges::range<Value>) {
      using Item = Value::value_type;
      for (std::size_t n = take_count(); n > 0; --n) value.insert(value.end(), take<Item>());
    } else {
      members_of(value, *this);
    }
  }

  void fill(SharedSketch& sketch) {
    const auto number = take<std::size_t>();
    if (number == sketches_.size()) {
      Sketch sums{};
      copy(sums.data(), sizeof sums);
      sketches_.emplace_back(sums);
    }
    sketch = sketches_.at(number);
  }

  std::string_view rest_;
  std::vector<SharedSketch> sketches_;
};

}  // namespace gradaudit::store
