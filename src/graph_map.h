// The structure of a CUDA graph, as plain data.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "src/site.h"

namespace gradaudit {

struct GraphNode {
  std::string type;  // "kernel", "memcpy", "memset", ...
  std::string name;  // A kernel's, demangled.
  std::array<unsigned, 3> grid{};
  std::array<unsigned, 3> block{};
  std::uint64_t bytes = 0;   // A kernel's dynamic shared memory, or what is copied or set.
  std::vector<Site> probes;  // Those that this kernel serves, in the order of enqueueing.
  std::string module;        // These two are empty where no probe tells them.
  std::string phase;         // "forward", "loss" (both ways), "backward" or "update".
};

struct GraphMap {
  std::vector<GraphNode> nodes;  // Each after all that it depends on.
  std::vector<std::pair<int, int>> edges;
};

// Fills in modules and phases, from the probes that stand before and after each node.
void attribute_nodes(GraphMap& map);

}  // namespace gradaudit
