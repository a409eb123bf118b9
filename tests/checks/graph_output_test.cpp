#include "checks/graph_output.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "checks/report.h"

namespace gradaudit {
namespace {

using ::testing::HasSubstr;

GraphNode probe(std::string name, Kind kind) {
  return {.type = "kernel", .probe = Site{std::move(name), kind}};
}

GraphNode kernel(std::string name) {
  return {.type = "kernel", .name = std::move(name)};
}

TEST(GraphMap, NodesBelongToTheModuleAndPhaseThatProbesShow) {
  GraphMap map{.nodes = {probe("block", Kind::Input), kernel("shift"),
                         probe("block.fc", Kind::Input), kernel("gemm"),
                         probe("block.fc", Kind::Value), kernel("residual"),
                         probe("block", Kind::Value), probe("block.fc", Kind::Grad), kernel("gemm"),
                         probe("block.fc.weight", Kind::ParamGrad),
                         probe("block.fc.weight", Kind::FinalGrad), kernel("adam")}};
  attribute_nodes(map);
  std::vector<std::string> places;
  for (const GraphNode& node : map.nodes) {
    if (!node.probe) places.push_back(node.module + " " + node.phase);
  }
  EXPECT_THAT(places, ::testing::ElementsAre("block forward", "block.fc forward", "block forward",
                                             "block.fc backward", " update"));
}

TEST(GraphMap, DotKeepsNamesAsTextAndMarksTheDivergence) {
  const Site site{"a\"];\\N<b>&lt;", Kind::Value};
  GraphMap map{.nodes = {kernel("void at::native::vectorized_elementwise_kernel<4, "
                                "at::native::GeluFunctor<float>>(int)"),
                         probe(site.name, site.kind)},
               .edges = {{0, 1}}};
  attribute_nodes(map);
  const std::string dot = to_dot(map, site);
  EXPECT_THAT(dot, HasSubstr(R"(label="GeluFunctor<float>)"));
  EXPECT_THAT(dot, HasSubstr(R"(FIRST DIVERGENCE\na\"];\\N<b>&amp;lt; (value))"));
  EXPECT_THAT(dot, HasSubstr("n0 -> n1"));
  EXPECT_EQ(Json::parse(to_json(map, site))["first_divergence"], 1);
  EXPECT_TRUE(Json::parse(to_json(map, std::nullopt))["first_divergence"].is_null());
}

}  // namespace
}  // namespace gradaudit
