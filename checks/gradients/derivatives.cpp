#include "checks/gradients/derivatives.h"

#include <algorithm>
#include <cmath>

#include "checks/compare/trials.h"
#include "checks/explain/pattern.h"
#include "checks/report/verdict.h"
#include "src/text.h"

namespace gradaudit {
namespace {

using Ruling = Weighed::Ruling;

Weighed weigh(const Derivative& derivative, Direction direction) {
  const auto found = derivative.trials.find(direction);
  if (found == derivative.trials.end()) return weigh_trials({}, derivative.floor);
  return weigh_trials(found->second, derivative.floor);
}

std::optional<Direction> wrong_direction(const Derivative& derivative) {
  for (const auto& [direction, trials] : derivative.trials) {
    if (weigh(derivative, direction).ruling == Ruling::Wrong) return direction;
  }
  return std::nullopt;
}

bool is_wrong(const TriedFunction& function, const Derivative& derivative) {
  return derivative.unwritten || wrong_direction(derivative) ||
         (function.must_take_any_strides && derivative.strides_error > 0);
}

// The relative error in the whole gradient that would have shown.
double limit_of(const Derivative& derivative) {
  double limit = INFINITY;
  for (const auto& [direction, trials] : derivative.trials) {
    const Weighed weighed = weigh(derivative, direction);
    if (weighed.ruling != Ruling::Agrees) return INFINITY;
    if (direction == Direction::Random || direction == Direction::Steepest)
      limit = std::min(limit, weighed.limit);
  }
  return limit;
}

std::string argument_of(const Derivative& derivative) {
  return derivative.position ? concat("input ", *derivative.position) : derivative.name;
}

void add_portion(const Portion& portion, const std::string& state, Finding& finding) {
  const std::string noun = portion.pattern.substr(0, portion.pattern.size() - 1);
  finding.evidence["pattern"] = portion.pattern;
  finding.evidence["indices"] = portion.indices;
  finding.details.push_back({"pattern", concat(name_indices(noun, portion.indices, portion.count),
                                               portion.count == 1 ? " is " : " are ", state)});
}

// One factor, if a random step and the steepest both show it.
std::optional<double> factor_of(const Derivative& derivative) {
  const Weighed random = weigh(derivative, Direction::Random);
  const Weighed steepest = weigh(derivative, Direction::Steepest);
  if (weigh(derivative, Direction::Outward).ruling == Ruling::Wrong &&
      steepest.ruling == Ruling::Agrees) {
    return std::nullopt;
  }
  const Weighed& sharper = random.limit < steepest.limit ? random : steepest;
  const double blur = random.limit + steepest.limit - 2 * derivative.floor;
  const bool is_alike =
      std::isinf(blur) || std::fabs(random.factor - steepest.factor) <=
                              std::fabs(sharper.factor - 1) / 4 + blur * std::fabs(sharper.factor);
  const bool shows = std::isfinite(sharper.factor) && std::fabs(sharper.factor - 1) > sharper.limit;
  return is_alike && shows ? std::optional(sharper.factor) : std::nullopt;
}

void explain_trials(const Derivative& derivative, Direction direction, Finding& finding) {
  const Weighed weighed = weigh(derivative, direction);
  finding.relative_error = std::fabs(weighed.error);
  finding.evidence["limit"] = number(weighed.limit);
  finding.measure = concat("off by ", percent(std::fabs(weighed.error)), " against a limit of ",
                           percent(weighed.limit));
  finding.fix = "mend the backward; if it differs on purpose, allow wrong_derivative for it";
  if (derivative.is_missing) {
    finding.details.push_back({"pattern", "the backward gives None, and the results depend on it"});
  } else if (!std::isfinite(weighed.factor)) {
    finding.details.push_back({"pattern", "the results do not move with it, as in a rounding"});
  } else if (derivative.part && weigh(derivative, Direction::Part).ruling == Ruling::Wrong) {
    const bool is_zero = weigh(derivative, Direction::Part).factor == 0;
    add_portion(*derivative.part, is_zero ? "zero or NaN" : "wrong", finding);
  } else if (direction == Direction::LastLine && !factor_of(derivative)) {
    finding.details.push_back(
        {"pattern",
         "it is wrong for what comes in at the last row or column; check the last block"});
  } else if (const std::optional<double> factor = factor_of(derivative)) {
    finding.evidence["pattern"] = "scale";
    finding.evidence["factor"] = number(*factor);
    finding.details.push_back({"pattern", "it is " + in_words(*factor, weighed.limit)});
  } else {
    finding.evidence["pattern"] = "spread";
    finding.details.push_back({"pattern", "no one factor explains it; a term may be missing"});
  }
}

void explain_strides(const Derivative& derivative, Finding& finding) {
  finding.relative_error = derivative.strides_error;
  finding.evidence["ignores_strides"] = true;
  finding.message += " if the incoming gradient has other strides";
  finding.fix = "call .contiguous() on the incoming gradient, or pass its strides to the kernel";
}

// The first caller for which the config does not allow it. It may name the function too.
Site site_of(const Config& config, const TriedFunction& function) {
  const auto is_excused = [&config](const std::string& name) {
    return allows(config, Cause::WrongDerivative, name);
  };
  const std::vector<std::string>& modules = function.modules;
  const auto open = std::ranges::find_if_not(modules, is_excused);
  if (modules.empty() || (open != modules.end() && is_excused(function.name)))
    return {function.name, Kind::InputGrad};
  return {open != modules.end() ? *open : modules[0], Kind::InputGrad};
}

Finding finding_of(const Config& config, const TriedFunction& function,
                   const Derivative& derivative) {
  Finding finding{
      .cause = Cause::WrongDerivative,
      .step = function.step,
      .site = site_of(config, function),
      .source = function.source,
      .summary = concat("the backward of ", function.name, " is wrong"),
      .message = concat("the backward of ", function.name, " is not its forward's derivative for ",
                        argument_of(derivative)),
      .stands_alone = true};
  finding.place.is_at_record = false;
  finding.evidence["function"] = function.name;
  finding.evidence["argument"] =
      derivative.position ? Json(*derivative.position) : Json(derivative.name);
  if (!derivative.form.empty()) finding.details.push_back({"input", derivative.form});
  if (derivative.unwritten) {
    add_portion(*derivative.unwritten, "taken from memory that nothing has written", finding);
    finding.fix = "check the kernel's grid and masks, or allocate the gradient with zeros";
  } else if (const std::optional<Direction> direction = wrong_direction(derivative)) {
    explain_trials(derivative, *direction, finding);
  } else {
    explain_strides(derivative, finding);
  }
  if (function.is_compiled) {
    finding.evidence["stage"] = "inductor";
    finding.fix =
        "keep this code out of the graph with torch.compiler.disable, and report it to PyTorch; "
        "under backend=\"aot_eager\" it is right";
  }
  return finding;
}

std::string why_unjudged(const Derivative& derivative) {
  const auto is_erratic = [&derivative](const auto& entry) {
    return weigh(derivative, entry.first).ruling != Ruling::Agrees;
  };
  return std::ranges::any_of(derivative.trials, is_erratic)
             ? "derivatives whose trials contradict each other, as at kinks or jumps"
             : "derivatives for which rounding, noise or curvature drowns every step";
}

}  // namespace

bool has_wrong_derivative(const TriedFunction& function) {
  return std::ranges::any_of(function.derivatives, [&function](const Derivative& derivative) {
    return is_wrong(function, derivative);
  });
}

std::vector<Gap> file_derivatives(const Config& config, const TriedFunction& function,
                                  Casebook& casebook) {
  if (!function.trouble.empty())
    return {{concat("the backward of ", function.name, ", since ", function.trouble)}};
  std::vector<Gap> gaps;
  bool has_note = false;
  for (const Derivative& derivative : function.derivatives) {
    if (is_wrong(function, derivative)) {
      casebook.findings.push_back(finding_of(config, function, derivative));
      continue;
    }
    if (derivative.strides_error > 0 && !std::exchange(has_note, true)) {
      Finding& note = casebook.notes.emplace_back(finding_of(config, function, derivative));
      note.cause.reset();
      note.message += "; this loop gave it none";
    }
    if (const double limit = limit_of(derivative); limit <= config.detect) {
      casebook.derivatives.push_back({function.name, argument_of(derivative), limit});
    } else {
      gaps.push_back(
          {why_unjudged(derivative), {concat(argument_of(derivative), " of ", function.name)}});
    }
  }
  return gaps;
}

Report report_on(const Config& config, const TriedFunction& function, const std::string& device) {
  Casebook casebook;
  constexpr const char* kSharpen =
      "have it take or return a wider type, or give it larger tensors, away from any kink";
  const bool may_be_wrong = allows(config, Cause::WrongDerivative, site_of(config, function).name);
  for (const Gap& gap : file_derivatives(config, function, casebook)) {
    if (may_be_wrong) {
      casebook.gaps.push_back(gap);
    } else {
      casebook.obstacles.push_back(
          {"it could not check " + gap.in_full(), function.trouble.empty() ? kSharpen : ""});
    }
  }
  if (function.derivatives.empty() && function.trouble.empty()) {
    casebook.obstacles.push_back(
        {"no input has elements that need a gradient", "set requires_grad on the inputs to check"});
  }
  for (Finding& finding : casebook.findings) finding.step.reset();
  Survey survey{.title = function.name,
                .check = "gradients",
                .backend = "eager",
                .device = device,
                .has_reference = false};
  survey.coverage.has_loop = false;
  return decide(config, std::move(casebook), std::move(survey));
}

}  // namespace gradaudit
