// Reads and writes a stored struct through one list of its fields. Unlike nlohmann's macros, it
// checks the range of each number, since a file may come from anywhere.
#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <ranges>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "src/site.h"
#include "src/source.h"
#include "src/store/error.h"

namespace gradaudit::store {

using Json = nlohmann::json;

// Specialised for each struct, with `static void each(auto& value, auto field)`, which calls
// `field(name, member)`. A field that the JSON lacks keeps its default, so that older files open.
template <typename Struct>
struct Fields;

template <typename Value>
Json encode(const Value& value);

template <typename Value>
void decode(const Json& json, Value& value);

template <typename Value>
Value decoded(const Json& json) {
  Value value{};
  decode(json, value);
  return value;
}

template <typename Value>
concept HasFields = requires { sizeof(Fields<Value>); };

template <typename Value>
concept Optional = requires(Value value) { value.has_value(); };

template <typename Value>
concept PairLike = requires(Value value) { value.second; };

template <typename Value>
concept MapLike = requires { typename Value::mapped_type; };

inline void require(bool holds, std::string_view what) {
  if (!holds) throw TraceError("it is corrupt: " + std::string(what));
}

// Maps become lists of pairs, since their keys need not be text.
template <typename Value>
Json encode(const Value& value) {
  if constexpr (std::is_same_v<Value, Kind>) {
    return value == Kind::SurvivingGrad ? "surviving_grad" : name_of(value);
  } else if constexpr (HasFields<Value>) {
    Json json = Json::object();
    Fields<Value>::each(value,
                        [&](const char* name, const auto& part) { json[name] = encode(part); });
    return json;
  } else if constexpr (Optional<Value>) {
    return value ? encode(*value) : Json();
  } else if constexpr (PairLike<Value>) {
    return Json::array({encode(value.first), encode(value.second)});
  } else if constexpr (std::ranges::range<Value> && !std::is_same_v<Value, std::string>) {
    Json json = Json::array();
    for (const auto& item : value) json.push_back(encode(item));
    return json;
  } else {
    return value;
  }
}

inline Kind decode_kind(const Json& json) {
  for (int kind = 0; kind <= static_cast<int>(Kind::SurvivingGrad); ++kind) {
    if (json == encode(static_cast<Kind>(kind))) return static_cast<Kind>(kind);
  }
  throw TraceError("it is corrupt: a site has an unknown kind");
}

template <typename Value>
void decode(const Json& json, Value& value) {
  if constexpr (std::is_same_v<Value, Kind>) {
    value = decode_kind(json);
  } else if constexpr (HasFields<Value>) {
    require(json.is_object(), "an object was expected");
    Fields<Value>::each(value, [&](const char* name, auto& part) {
      if (const auto found = json.find(name); found != json.end()) decode(*found, part);
    });
  } else if constexpr (Optional<Value>) {
    if (!json.is_null()) decode(json, value.emplace());
  } else if constexpr (PairLike<Value>) {
    decode(json.at(0), value.first);
    decode(json.at(1), value.second);
  } else if constexpr (MapLike<Value>) {
    using Entry = std::pair<typename Value::key_type, typename Value::mapped_type>;
    for (Entry& entry : decoded<std::vector<Entry>>(json)) value.insert(std::move(entry));
  } else if constexpr (std::ranges::range<Value> && !std::is_same_v<Value, std::string>) {
    require(json.is_array(), "a list was expected");
    for (const Json& item : json) {
      value.insert(value.end(), decoded<typename Value::value_type>(item));
    }
  } else if constexpr (std::is_integral_v<Value> && !std::is_same_v<Value, bool>) {
    require(json.is_number_unsigned()
                ? std::in_range<Value>(json.get<std::uint64_t>())
                : json.is_number_integer() && std::in_range<Value>(json.get<std::int64_t>()),
            "a whole number is out of range");
    json.get_to(value);
  } else {
    json.get_to(value);
  }
}

template <>
struct Fields<Site> {
  static void each(auto& site, auto field) {
    field("name", site.name);
    field("kind", site.kind);
  }
};

template <>
struct Fields<Source> {
  static void each(auto& source, auto field) {
    field("file", source.file);
    field("line", source.line);
    field("code", source.code);
  }
};

}  // namespace gradaudit::store
