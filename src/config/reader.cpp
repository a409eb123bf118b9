#include "src/config/reader.h"

#include <array>
#include <cerrno>
#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>
#include <system_error>
#include <utility>

#include "src/backend.h"
#include "src/config/yaml_value.h"
#include "src/json.h"
#include "src/text.h"

namespace gradaudit {
namespace {

constexpr std::size_t kLargestFile = std::size_t{1} << 20;

template <typename... Texts>
constexpr auto words(Texts... texts) {
  return std::array{std::string_view(texts)...};
}

int count(const YamlValue& value) {
  return static_cast<int>(value.whole_number(std::numeric_limits<int>::max()));
}

Tolerance read_tolerance(const YamlValue& value) {
  using Mode = Tolerance::Mode;
  if (!value.is_map()) {
    const std::string text = value.node().IsScalar() ? value.node().Scalar() : "";
    if (text.empty() || text.find_first_of("0123456789.+-") == 0) {
      value.expected("auto, exact, {relative: 1e-3} or {rtol: 1e-5, atol: 1e-8}");
    }
    return {.mode = value.choice(words("auto", "exact")) == 0 ? Mode::Auto : Mode::Exact};
  }
  Tolerance tolerance;
  for (const auto& [key, number] : value.entries(words("relative", "rtol", "atol"))) {
    const Mode mode = key == "relative" ? Mode::Relative : Mode::Elementwise;
    if (tolerance.mode != Mode::Auto && tolerance.mode != mode) {
      number.fail("give either relative, or rtol and atol, not both");
    }
    tolerance.mode = mode;
    if (key == "relative") tolerance.relative = number.non_negative();
    if (key == "rtol") tolerance.rtol = number.non_negative();
    if (key == "atol") tolerance.atol = number.non_negative();
  }
  if (tolerance.mode == Mode::Auto) value.fail("tolerance needs relative, or rtol and atol");
  return tolerance;
}

std::vector<YamlValue> some(const YamlValue& value) {
  std::vector<YamlValue> items = value.items();
  if (items.empty()) value.expected("at least one value");
  return items;
}

std::vector<Located> read_globs(const YamlValue& value) {
  std::vector<Located> globs;
  for (const YamlValue& item : some(value)) globs.push_back(item.text());
  return globs;
}

ProbeRule read_rule(const YamlValue& value) {
  ProbeRule rule;
  for (const auto& [key, field] : value.entries(words("match", "kinds", "tolerance", "skip"))) {
    if (key == "match") rule.globs = read_globs(field);
    if (key == "tolerance") rule.tolerance = read_tolerance(field);
    if (key == "skip") rule.skip = field.boolean();
    if (key != "kinds") continue;
    for (const YamlValue& kind : some(field)) {
      rule.kinds.insert(static_cast<Kind>(kind.choice(kKindNames)));
    }
  }
  if (rule.globs.empty()) value.fail("a probe rule needs match, such as match: \"*\"");
  return rule;
}

Allowance read_allowance(const YamlValue& value) {
  Allowance allowance;
  bool has_cause = false;
  for (const auto& [key, field] : value.entries(words("cause", "match"))) {
    if (key == "match") allowance.globs = read_globs(field);
    if (key != "cause") continue;
    allowance.cause = static_cast<Cause>(field.choice(kCauseNames));
    has_cause = true;
  }
  if (!has_cause) value.fail("an allow rule needs a cause");
  return allowance;
}

ShardRule read_shard_rule(const YamlValue& value) {
  ShardRule rule;
  bool has_dim = false;
  for (const auto& [key, field] : value.entries(words("match", "dim"))) {
    if (key == "match") rule.globs = read_globs(field);
    if (key != "dim") continue;
    rule.dim = count(field);
    has_dim = true;
  }
  if (rule.globs.empty() || !has_dim)
    value.fail("a shard rule needs match and dim, such as {match: \"*.qkv.weight\", dim: 0}");
  return rule;
}

std::optional<int> read_ranks(const YamlValue& value) {
  constexpr int kMostRanks = 1 << 20;
  if (value.is_null()) return std::nullopt;
  const auto ranks = static_cast<int>(value.whole_number(kMostRanks));
  if (ranks == 0) value.expected("at least 1");
  return ranks;
}

template <typename Read>
auto read_list(const YamlValue& value, const Read& read) {
  std::vector<decltype(read(value))> list;
  if (value.is_null()) return list;
  for (const YamlValue& item : value.items()) list.push_back(read(item));
  return list;
}

void read_steps(const YamlValue& value, Config& config) {
  config.first_step = 0;
  config.end_step.reset();
  if (value.is_null()) return;
  for (const auto& [key, field] : value.entries(words("from", "to"))) {
    if (key == "from") config.first_step = count(field);
    if (key == "to" && !field.is_null()) config.end_step = count(field);
  }
  if (config.end_step && *config.end_step <= config.first_step) {
    value.fail("steps selects no step: to is excluded, and must be greater than from");
  }
}

double read_detect(const YamlValue& value) {
  const double error = value.non_negative();
  if (error == 0 || error > 1) value.expected("a relative error above 0 and up to 1, such as 0.05");
  return error;
}

Config::Determinism read_determinism(const YamlValue& value) {
  using enum Config::Determinism;
  constexpr auto kWords = words("auto", "true", "false", "yes", "no", "on", "off");
  const std::size_t word = value.choice(kWords);
  if (word == 0) return Auto;
  return word % 2 == 1 ? On : Off;
}

std::set<Check> read_checks(const YamlValue& value) {
  std::set<Check> checks;
  for (const YamlValue& item : some(value)) {
    if (item.node().IsScalar() && item.node().Scalar().find(',') != std::string::npos) {
      item.expected("one check or a list, as in [parity, accumulation]");
    }
    checks.insert(static_cast<Check>(item.choice(kCheckNames)));
  }
  return checks;
}

Located read_backend(const YamlValue& value) {
  std::array<std::string_view, kBackends.size()> names;
  std::ranges::transform(kBackends, names.begin(), &Backend::name);
  return {std::string(names.at(value.choice(names))), value.where()};
}

// Quoted text stays text; other scalars are typed by their looks.
nlohmann::json read_scalar(const YamlValue& value) {
  if (value.is_null()) return nullptr;
  std::string text = value.text().text;
  if (value.node().Tag() == "!") return text;
  const nlohmann::json typed = nlohmann::json::parse(lower_case(text), nullptr, false);
  return typed.is_boolean() || typed.is_number() ? typed : nlohmann::json(text);
}

std::optional<Located> read_compile(const YamlValue& value) {
  if (value.is_null()) return std::nullopt;
  nlohmann::json arguments = nlohmann::json::object();
  for (const auto& [key, field] :
       value.entries(words("backend", "dynamic", "fullgraph", "mode", "options"))) {
    nlohmann::json& argument = arguments[std::string(key)];
    if (field.is_null()) continue;
    if (key == "dynamic" || key == "fullgraph") argument = field.boolean();
    if (key == "backend" || key == "mode") argument = field.text().text;
    if (key != "options") continue;
    for (const auto& [option, setting] : field.any_entries())
      argument[option] = read_scalar(setting);
  }
  return Located{dump_json(arguments), value.where()};
}

std::optional<LoopTarget> read_loop(const YamlValue& value) {
  if (value.is_null()) return std::nullopt;
  if (!value.is_map()) return LoopTarget{value.text()};
  const auto entries = value.entries(words("script"));
  if (entries.empty()) value.expected("FILE.py:FUNCTION, or {script: [FILE.py, ARGUMENT, ...]}");
  const std::vector<YamlValue> command = some(entries[0].second);
  LoopTarget target{command[0].text(), true};
  for (const YamlValue& argument : std::span(command).subspan(1)) {
    if (!argument.node().IsScalar()) argument.expected("a list of words, with null in quotes");
    target.arguments.push_back(argument.node().Scalar().empty() ? "" : argument.text().text);
  }
  return target;
}

void read(const YamlValue& root, Config& config) {
  if (root.is_null()) return;
  constexpr auto kKeys = words("train", "reference", "check", "backend", "device", "seed", "warmup",
                               "steps", "deterministic", "tolerance", "detect", "probes", "allow",
                               "compile", "grad_attribute", "ranks", "reference_ranks", "shards");
  const std::optional<Located> earlier_compile = std::exchange(config.compile, std::nullopt);
  bool keeps_compile = true;
  for (const auto& [key, value] : root.entries(kKeys)) {
    // Whoever overrides a config's backend has no use for that backend's arguments.
    const bool drops_compile =
        key == "backend" && capture_of(read_backend(value).text) != Capture::Compiled;
    if (key == "compile" || drops_compile) keeps_compile = false;
    if (key == "train") config.train = read_loop(value);
    if (key == "reference") config.reference = read_loop(value);
    if (key == "check") config.checks = read_checks(value);
    if (key == "backend") config.backend = read_backend(value);
    if (key == "device") config.device = {lower_case(value.text().text), value.where()};
    if (key == "seed") config.seed = value.whole_number(std::numeric_limits<std::uint64_t>::max());
    if (key == "warmup") config.warmup = count(value);
    if (key == "steps") read_steps(value, config);
    if (key == "deterministic") config.deterministic = read_determinism(value);
    if (key == "grad_attribute") config.grad_attribute = value.text();
    if (key == "compile") config.compile = read_compile(value);
    if (key == "tolerance") config.tolerance = read_tolerance(value);
    if (key == "detect") config.detect = read_detect(value);
    if (key == "probes") config.probes = read_list(value, read_rule);
    if (key == "allow") config.allow = read_list(value, read_allowance);
    if (key == "ranks") config.ranks = read_ranks(value);
    if (key == "reference_ranks") config.reference_ranks = read_ranks(value);
    if (key == "shards") config.shards = read_list(value, read_shard_rule);
  }
  if (keeps_compile) config.compile = earlier_compile;
}

}  // namespace

void read_config_file(const std::filesystem::path& path, Config& config) {
  const std::string origin = printable(path.string());
  std::string text(kLargestFile + 1, '\0');
  std::ifstream file(path, std::ios::binary);
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  if (!file.is_open() || file.bad()) {
    throw ConfigError(origin + ": cannot read it: " + std::generic_category().message(errno));
  }
  text.resize(file.gcount());
  if (text.size() > kLargestFile) throw ConfigError(origin + ": a config may hold at most 1 MiB");
  read(YamlValue::parse(text, origin, true), config);
}

void read_settings(const std::string& text, const std::string& origin, Config& config) {
  read(YamlValue::parse(text, origin, false), config);
}

}  // namespace gradaudit
