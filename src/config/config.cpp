#include "src/config/config.h"

#include <algorithm>

#include "src/text.h"

namespace gradaudit {
namespace {

bool any_covers(const std::vector<Located>& globs, std::string_view name) {
  return std::ranges::any_of(globs,
                             [name](const Located& glob) { return covers(glob.text, name); });
}

bool covers_any(std::string_view glob, const std::set<std::string>& names) {
  return std::ranges::any_of(names, [glob](const std::string& name) { return covers(glob, name); });
}

std::vector<std::string> components(const std::string& dotted) {
  std::vector<std::string> parts;
  std::istringstream in(dotted);
  for (std::string part; std::getline(in, part, '.');) parts.push_back(part);
  return parts;
}

// The glob with each misspelt component mended, if that makes it match; otherwise a near name.
std::optional<std::string> suggest(const std::string& glob, const std::set<std::string>& names) {
  std::set<std::string> known;
  for (const std::string& name : names) {
    for (std::string& part : components(name)) known.insert(std::move(part));
  }
  const std::vector<std::string> words(known.begin(), known.end());
  std::vector<std::string> parts = components(glob);
  for (std::string& part : parts) {
    if (part.find_first_of("*?") == std::string::npos) part = nearest(part, words).value_or(part);
  }
  std::string mended = join(parts, ".");
  if (covers_any(mended, names)) return mended;
  return nearest(glob, {names.begin(), names.end()});
}

void require_match(const Located& glob, const std::set<std::string>& names) {
  if (covers_any(glob.text, names)) return;
  const std::optional<std::string> near = suggest(glob.text, names);
  const std::string hint =
      near ? "did you mean " + in_quotes(*near) + "?"
           : "the loop watches " + printable(list_some({names.begin(), names.end()}, 8));
  throw ConfigError(
      concat(glob.where, ": no module or tensor matches ", in_quotes(glob.text), "; ", hint));
}

}  // namespace

std::vector<std::string_view> names_of(const std::set<Check>& checks) {
  std::vector<std::string_view> names;
  names.reserve(checks.size());
  for (const Check check : checks) names.push_back(kCheckNames.at(static_cast<std::size_t>(check)));
  return names;
}

std::optional<Tolerance> select(const Config& config, const Site& site) {
  for (auto rule = config.probes.rbegin(); rule != config.probes.rend(); ++rule) {
    const bool of_kind = rule->kinds.empty() || rule->kinds.contains(public_kind(site.kind)) ||
                         (site.kind == Kind::InputGrad && rule->kinds.contains(Kind::Grad));
    if (!of_kind || !any_covers(rule->globs, site.name)) continue;
    if (rule->skip) return std::nullopt;
    return rule->tolerance.value_or(config.tolerance);
  }
  if (std::ranges::all_of(config.probes, &ProbeRule::skip)) return config.tolerance;
  return std::nullopt;
}

std::optional<int> split_dim(const Config& config, std::string_view name) {
  std::optional<int> dim;
  for (const ShardRule& rule : config.shards) {
    if (any_covers(rule.globs, name)) dim = rule.dim;
  }
  return dim;
}

bool allows(const Config& config, Cause cause, std::string_view site) {
  return std::ranges::any_of(config.allow, [&](const Allowance& allowance) {
    return allowance.cause == cause &&
           (allowance.globs.empty() || any_covers(allowance.globs, site));
  });
}

void require_matches(const Config& config, const std::set<std::string>& names) {
  for (const ProbeRule& rule : config.probes) {
    for (const Located& glob : rule.globs) require_match(glob, names);
  }
  for (const ShardRule& rule : config.shards) {
    for (const Located& glob : rule.globs) require_match(glob, names);
  }
  for (const Allowance& allowance : config.allow) {
    for (const Located& glob : allowance.globs) require_match(glob, names);
  }
}

}  // namespace gradaudit
