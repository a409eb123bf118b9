// Writes JSON text.
#pragma once

#include <string>

namespace gradaudit {

// For either of nlohmann's types. Bytes that are not UTF-8 become U+FFFD.
template <typename Json>
std::string dump_json(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace gradaudit
