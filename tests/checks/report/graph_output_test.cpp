#include "checks/report/graph_output.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "checks/report/report.h"

namespace gradaudit {
namespace {

using ::testing::HasSubstr;

GraphNode probe(std::string name, Kind kind) {
  return {.type = "kernel", .probes = {{std::move(name), kind}}};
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
    if (node.probes.empty()) places.push_back(node.module + " " + node.phase);
  }
  EXPECT_THAT(places, ::testing::ElementsAre("block forward", "block.fc forward", "block forward",
                                             "block.fc backward", " update"));
}

TEST(GraphMap, AKernelOfSeveralProbesCountsForEach) {
  const Site input{"second", Kind::Input};
  GraphMap map{.nodes = {kernel("gemm"),
                         {.type = "kernel", .probes = {{"first", Kind::Value}, input}},
                         kernel("tanh")}};
  attribute_nodes(map);
  EXPECT_EQ(map.nodes[0].module, "first");
  EXPECT_EQ(map.nodes[2].module, "second");
  EXPECT_THAT(to_dot(map, input), HasSubstr(R"(FIRST DIVERGENCE\nsecond (input)\nand 1 more)"));
  const Json node = Json::parse(to_json(map, std::nullopt))["nodes"][1];
  EXPECT_EQ(node["site"], "first");
  EXPECT_EQ(node["probes"].dump(), R"([["first","value"],["second","input"]])");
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
