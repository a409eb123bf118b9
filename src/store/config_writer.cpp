#include "src/store/config_writer.h"

#include <nlohmann/json.hpp>

#include "src/json.h"

namespace gradaudit {
namespace {

using Json = nlohmann::json;

Json tolerance_json(const Tolerance& tolerance) {
  using enum Tolerance::Mode;
  if (tolerance.mode == Relative) return {{"relative", tolerance.relative}};
  if (tolerance.mode == Elementwise) return {{"rtol", tolerance.rtol}, {"atol", tolerance.atol}};
  return tolerance.mode == Auto ? "auto" : "exact";
}

Json rule_json(const ProbeRule& rule) {
  Json json = {{"skip", rule.skip}};
  for (const Located& glob : rule.globs) json["match"].push_back(glob.text);
  for (const Kind kind : rule.kinds) json["kinds"].push_back(name_of(kind));
  if (rule.tolerance) json["tolerance"] = tolerance_json(*rule.tolerance);
  return json;
}

Json allowance_json(const Allowance& allowance) {
  Json json = {{"cause", name_of(allowance.cause)}};
  for (const Located& glob : allowance.globs) json["match"].push_back(glob.text);
  return json;
}

}  // namespace

std::string write_config(const Config& config) {
  using enum Config::Determinism;
  const std::vector<std::string_view> checks = names_of(config.checks);
  Json json = {
      {"check", checks.size() == 1 ? Json(checks[0]) : Json(checks)},
      {"backend", config.backend.text},
      {"device", config.device.text},
      {"seed", config.seed},
      {"warmup", config.warmup},
      {"steps",
       {{"from", config.first_step}, {"to", config.end_step ? Json(*config.end_step) : Json()}}},
      {"deterministic", config.deterministic == Auto ? "auto" : Json(config.deterministic == On)},
      {"compile", config.compile ? Json::parse(config.compile->text) : Json()},
      {"grad_attribute", config.grad_attribute.text},
      {"tolerance", tolerance_json(config.tolerance)},
      {"detect", config.detect},
      {"probes", Json::array()},
      {"allow", Json::array()}};
  for (const ProbeRule& rule : config.probes) json["probes"].push_back(rule_json(rule));
  for (const Allowance& allowance : config.allow)
    json["allow"].push_back(allowance_json(allowance));
  for (const ShardRule& rule : config.shards) {
    Json entry = {{"dim", rule.dim}};
    for (const Located& glob : rule.globs) entry["match"].push_back(glob.text);
    json["shards"].push_back(entry);
  }
  return dump_json(json);
}

}  // namespace gradaudit
