#include "checks/report/graph_output.h"

#include <algorithm>

#include "checks/report/finding.h"
#include "src/json.h"
#include "src/text.h"

namespace gradaudit {
namespace {

constexpr std::size_t kLongestName = 44;

int marked_node(const GraphMap& map, const std::optional<Site>& divergent) {
  const auto found = std::ranges::find_if(map.nodes, [&divergent](const GraphNode& node) {
    return std::ranges::count(node.probes, divergent) > 0;
  });
  return found != map.nodes.end() ? static_cast<int>(found - map.nodes.begin()) : -1;
}

// The probe that a node goes by, if it has any.
const Site* named_probe(const GraphNode& node, const std::optional<Site>& divergent) {
  const auto found = std::ranges::find(node.probes, divergent);
  return found != node.probes.end() ? &*found
                                    : (node.probes.empty() ? nullptr : node.probes.data());
}

std::string escaped(std::string_view text) {
  std::string result;
  for (const char letter : printable(text)) {
    if (letter == '"' || letter == '\\') result += '\\';
    result += letter == '&' ? "&amp;" : std::string(1, letter);
  }
  return result;
}

// The function's own name, and for torch's generic kernels, that of the operation.
std::string short_name(const std::string& full) {
  std::string name = full;
  for (const std::string noise :
       {"void ", "(anonymous namespace)::", "at::native::", "at::cuda::"}) {
    for (std::size_t at = name.find(noise); at != std::string::npos; at = name.find(noise)) {
      name.erase(at, noise.size());
    }
  }
  const std::size_t end = std::min(name.find_first_of("<("), name.size());
  const bool generic = name.substr(0, end).ends_with("elementwise_kernel") ||
                       name.starts_with("reduce_kernel") || name.starts_with("multi_tensor_apply");
  if (generic && end < name.size()) {
    name.erase(0, std::min(name.find_first_not_of("<0123456789, ", end), name.size()));
    name.resize(std::min(name.find('('), name.size()));
  } else {
    name.resize(end);
  }
  return name.size() <= kLongestName ? name : name.substr(0, kLongestName) + "...";
}

std::string launch_shape(const std::array<unsigned, 3>& sizes) {
  const std::size_t used = sizes[2] > 1 ? 3 : (sizes[1] > 1 ? 2 : 1);
  return join(std::span(sizes).first(used), "x");
}

std::string node_line(const GraphNode& node, int id, const Site* probe, bool marked) {
  std::string label = escaped(node.type);
  std::string style;
  if (probe != nullptr) {
    label = (marked ? "FIRST DIVERGENCE\\n" : "") + escaped(describe(*probe));
    if (node.probes.size() > 1) label += concat("\\nand ", node.probes.size() - 1, " more");
    style = marked ? R"(, shape=octagon, fillcolor="#ffb3b3", color="#b00000", penwidth=3)"
                   : R"(, style="filled,rounded", fillcolor="#dbe9ff")";
  } else if (node.type == "kernel") {
    label = concat(escaped(short_name(node.name)), "\\n", launch_shape(node.grid), " x ",
                   launch_shape(node.block), " threads");
  } else if (node.bytes > 0) {
    label += concat("\\n", node.bytes, " bytes");
  }
  return concat("    n", id, " [label=\"", label, "\", tooltip=\"",
                escaped(node.name.substr(0, 1000)), "\"", style, "];\n");
}

}  // namespace

std::string to_json(const GraphMap& map, const std::optional<Site>& divergent) {
  const int marked = marked_node(map, divergent);
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  Json nodes = Json::array();
  for (const GraphNode& node : map.nodes) {
    const bool kernel = node.type == "kernel";
    const Site* probe = named_probe(node, divergent);
    Json probes = Json::array();
    for (const Site& site : node.probes)
      probes.push_back(Json::array({site.name, name_of(site.kind)}));
    nodes.push_back({{"id", nodes.size()},
                     {"type", node.type},
                     {"name", or_null(node.name)},
                     {"grid", kernel ? Json(node.grid) : Json()},
                     {"block", kernel ? Json(node.block) : Json()},
                     {"bytes", node.bytes},
                     {"module", or_null(node.module)},
                     {"phase", or_null(node.phase)},
                     {"site", probe != nullptr ? Json(probe->name) : Json()},
                     {"kind", probe != nullptr ? Json(name_of(probe->kind)) : Json()},
                     {"probes", probes}});
  }
  const Json json = {{"format", 1},
                     {"nodes", nodes},
                     {"edges", map.edges},
                     {"first_divergence", marked < 0 ? Json() : Json(marked)}};
  return dump_json(json, 1);
}

std::string to_dot(const GraphMap& map, const std::optional<Site>& divergent) {
  const int marked = marked_node(map, divergent);
  std::string out =
      "digraph cuda_graph {\n"
      "  graph [fontname=Helvetica, fontsize=11, labeljust=l, color=gray60, ranksep=0.2];\n"
      "  node [fontname=Helvetica, fontsize=9, shape=box, style=filled, fillcolor=white, "
      "height=0.25];\n"
      "  edge [arrowsize=0.5];\n";
  // A cluster for each run of nodes: one for a whole module would enclose its children's too.
  for (std::size_t first = 0; first < map.nodes.size();) {
    const GraphNode& head = map.nodes[first];
    const std::string title = head.module + (head.module.empty() ? "" : ": ") + head.phase;
    out += concat("  subgraph ", title.empty() ? "part_" : "cluster_", first, " {\n    label=\"",
                  escaped(title), "\";\n");
    for (; first < map.nodes.size(); ++first) {
      const GraphNode& node = map.nodes[first];
      if (node.module != head.module || node.phase != head.phase) break;
      out += node_line(node, static_cast<int>(first), named_probe(node, divergent),
                       static_cast<int>(first) == marked);
    }
    out += "  }\n";
  }
  for (const auto& [from, to] : map.edges) out += concat("  n", from, " -> n", to, ";\n");
  return out + "}";
}

}  // namespace gradaudit
