// Writes a CUDA graph's structure.
#pragma once

#include <optional>
#include <string>

#include "src/graph_map.h"

namespace gradaudit {

// `divergent` is the site of a finding; its first probe is marked.
std::string to_json(const GraphMap& map, const std::optional<Site>& divergent);
std::string to_dot(const GraphMap& map, const std::optional<Site>& divergent);

}  // namespace gradaudit
