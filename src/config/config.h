// An audit's settings. docs/config.md describes each key.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "src/cause.h"
#include "src/site.h"

namespace gradaudit {

class ConfigError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A value as it was written, for errors that show only later.
struct Located {
  std::string text;
  std::string where;  // "audit.yaml:7:12"
};

// FILE.py:FUNCTION or MODULE:FUNCTION, or a script with its arguments.
struct LoopTarget : Located {
  bool is_script = false;
  std::vector<std::string> arguments;
};

struct Tolerance {
  enum class Mode : std::uint8_t { Auto, Exact, Relative, Elementwise };

  Mode mode = Mode::Auto;
  double relative = 0;
  double rtol = 0;
  double atol = 0;
};

struct ProbeRule {
  std::vector<Located> globs;
  std::set<Kind> kinds;  // Empty for all.
  std::optional<Tolerance> tolerance;
  bool skip = false;
};

struct Allowance {
  Cause cause = Cause::WrongForward;
  std::vector<Located> globs;  // Empty for any site.
};

// Plain tensors that are split along `dim`, in the order of the ranks.
struct ShardRule {
  std::vector<Located> globs;
  int dim = 0;
};

enum class Check : std::uint8_t { Parity, Accumulation, Gradients };

// In the order of the enum.
inline constexpr auto kCheckNames =
    std::to_array<std::string_view>({"parity", "accumulation", "gradients"});

std::vector<std::string_view> names_of(const std::set<Check>& checks);

struct Config {
  enum class Determinism : std::uint8_t { Auto, On, Off };

  std::optional<LoopTarget> train;
  std::optional<LoopTarget> reference;
  std::set<Check> checks{Check::Parity};
  Located backend{"auto", ""};
  Located device{"auto", ""};
  std::uint64_t seed = 0;
  int warmup = 2;
  int first_step = 0;
  std::optional<int> end_step;  // Excluded.
  Determinism deterministic = Determinism::Auto;
  std::optional<Located> compile;  // Further arguments of torch.compile, as a JSON object.
  Located grad_attribute{"grad", ""};
  Tolerance tolerance;
  double detect = 0.05;  // Under `auto`, the relative error that a pass must be able to show.
  std::vector<ProbeRule> probes;
  std::vector<Allowance> allow;
  std::optional<int> ranks;  // How many processes gradaudit starts.
  std::optional<int> reference_ranks;
  std::vector<ShardRule> shards;

  [[nodiscard]] bool has(Check check) const { return checks.contains(check); }
};

// The tolerance of a site that the rules select; nothing for one that they leave out.
std::optional<Tolerance> select(const Config& config, const Site& site);

// By the last rule for that name, if there is one.
std::optional<int> split_dim(const Config& config, std::string_view name);

// `site` is empty for a finding that has none.
bool allows(const Config& config, Cause cause, std::string_view site);

// Throws for the first glob that covers none of `names`.
void require_matches(const Config& config, const std::set<std::string>& names);

}  // namespace gradaudit
