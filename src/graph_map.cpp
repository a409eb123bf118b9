#include "src/graph_map.h"

#include <algorithm>

namespace gradaudit {
namespace {

std::string parent_of(const std::string& name) {
  const std::size_t dot = name.rfind('.');
  return dot == std::string::npos ? "model" : name.substr(0, dot);
}

// The module that runs just before a probe of the forward.
std::string running_before(const Site& probe, const std::vector<std::string>& open) {
  if (probe.kind == Kind::Value) return std::string(base_name(probe));
  return open.empty() ? "" : open.back();
}

}  // namespace

void attribute_nodes(GraphMap& map) {
  std::vector<std::string> open;  // Modules whose input has been seen, and not yet their output.
  std::string module;             // Of the nodes after the last probe, unless the next says more.
  std::string phase;
  auto unassigned = map.nodes.begin();
  const auto assign = [&unassigned](auto end, const std::string& to, const std::string& in) {
    for (; unassigned < end; ++unassigned) {
      unassigned->module = to;
      unassigned->phase = in;
    }
  };
  // A kernel that serves several probes stands with its first.
  const auto pass = [&](auto node, const Site& probe) {
    const std::string name(base_name(probe));
    if (is_forward(probe.kind)) {
      assign(node, running_before(probe, open), "forward");
      if (probe.kind == Kind::Value) {
        open.erase(std::ranges::find(open, name), open.end());
      } else if (open.empty() || open.back() != name) {
        open.push_back(name);
      }
      assign(node + 1, name, phase = "forward");
      module = open.empty() ? "" : open.back();
    } else if (probe.kind == Kind::Grad) {
      // A gradient reaches a module's output just before that module's backward runs.
      assign(node, module, phase == "forward" ? "loss" : "backward");
      assign(node + 1, module = name, phase = "backward");
    } else if (probe.kind == Kind::FinalGrad) {
      assign(node + 1, module = "", phase = "update");
    } else {
      assign(node + 1, parent_of(name), phase = "backward");
    }
  };
  for (auto node = map.nodes.begin(); node != map.nodes.end(); ++node) {
    for (const Site& probe : node->probes) pass(node, probe);
  }
  assign(map.nodes.end(), module, phase);
}

}  // namespace gradaudit
