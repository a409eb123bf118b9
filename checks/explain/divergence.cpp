#include "checks/explain/divergence.h"

#include <algorithm>
#include <iomanip>

#include "src/text.h"

namespace gradaudit {
namespace {

Json numbers(const std::vector<double>& values) {
  Json list = Json::array();
  for (const double value : values) list.push_back(number(value));
  return list;
}

Json record_json(const Record* record) {
  if (record == nullptr) return nullptr;
  const Fingerprint& fingerprint = record->fingerprint;
  return {{"shape", record->shape},           {"dtype", info(record->dtype).name},
          {"norm", number(fingerprint.norm)}, {"largest", number(fingerprint.largest)},
          {"nans", fingerprint.nans},         {"infinities", fingerprint.infinities},
          {"replay", record->replay}};
}

// Whether the same step has an outcome for the same name that satisfies `test`.
template <typename Test>
bool has_sibling(const Outcome& fault, const Comparison& comparison, const Test& test) {
  return std::ranges::any_of(comparison.outcomes, [&](const Outcome& other) {
    return other.step == fault.step && other.site().name == fault.site().name && test(other);
  });
}

void name_phase(const Outcome& fault, const Comparison& comparison, bool has_graph,
                Finding& finding) {
  const Kind kind = fault.site().kind;
  const auto is_right_sum = [](const Outcome& other) {
    return other.site().kind == Kind::AccumulatedGrad && !other.faulty();
  };
  if (fault.before_step) {
    finding.cause = Cause::StartState;
    finding.message = "state differs before the first compared step";
    finding.fix =
        "start both runs from the same state: after a warm-up that trains, restore parameters, "
        "buffers and optimizer state in place";
  } else if (is_forward(kind)) {
    finding.cause = Cause::WrongForward;
    finding.message = kind == Kind::Input ? "this input is the first tensor that differs"
                                          : "this value is the first tensor that differs";
    finding.fix =
        concat("look at what computes it",
               has_graph ? ", and at any buffer, number or branch that a capture fixes" : "");
  } else if (kind == Kind::State) {
    finding.cause = Cause::WrongUpdate;
    finding.message = "all that was compared before it agrees, but this state differs";
    finding.fix =
        concat("look at what updates it",
               has_graph ? ": a graph keeps the learning rate and every other Python number "
                           "of its capture"
                         : ", and at how often that runs in a step");
  } else if (public_kind(kind) == Kind::FinalGrad && has_sibling(fault, comparison, is_right_sum)) {
    finding.cause = Cause::WrongUpdate;
    finding.message = "the backward gave the right gradient, but it differs at the update";
    finding.fix = "look at what happens to .grad after the backward: clipping, scaling, clearing";
  } else if (kind == Kind::InputGrad) {
    finding.cause = Cause::WrongBackward;
    finding.message = "this module's backward gives its input a wrong gradient";
    finding.fix = "look at this module's backward: its formula, its hooks, and what it saves";
  } else {
    finding.cause = Cause::WrongBackward;
    finding.message = "this gradient is the first tensor that differs";
    finding.fix =
        kind == Kind::AccumulatedGrad
            ? "look at what .grad held before this backward, and at where it is cleared"
            : "look at the backward that leads to it: the loss and its scale, hooks, saved tensors";
  }
}

void describe_absence(const Outcome& fault, const Comparison& comparison, bool has_graph,
                      Finding& finding) {
  const bool in_reference = fault.mismatch == Mismatch::OnlyInReference;
  finding.measure = in_reference ? "absent from the candidate" : "absent from the reference";
  if (!is_gradient(fault.site().kind)) return;
  const bool updates = std::ranges::any_of(comparison.outcomes, [&](const Outcome& other) {
    return other.step == fault.step && other.site().kind == Kind::FinalGrad && other.whole();
  });
  if (fault.site().kind == Kind::FinalGrad && !updates && finding.cause == Cause::WrongUpdate) {
    finding.message = concat("only the ", in_reference ? "reference" : "candidate",
                             " hands this gradient to an optimizer");
    finding.fix = "run the update in the same steps on both sides, and keep .grad until then";
  } else if (in_reference) {
    finding.cause = Cause::GradMissing;
    finding.message = "the reference has a gradient for this parameter, and the candidate has none";
    finding.fix = has_graph ? "check that the captured backward reaches it, and that nothing sets "
                              ".grad to None after "
                              "the capture"
                            : "check that the backward reaches it, and that nothing sets .grad to "
                              "None before the update";
  } else {
    finding.message = "the candidate has a gradient for this parameter, and the reference has none";
    finding.fix = has_graph
                      ? "capture again after freezing a parameter or leaving out a branch"
                      : "freeze the same parameters, and take the same branches, in both runs";
  }
}

std::string count_nonfinite(const Fingerprint& fingerprint) {
  return concat(fingerprint.nans, " NaN and ", fingerprint.infinities, " infinite");
}

void describe_nonfinite(const Outcome& fault, Finding& finding) {
  const Fingerprint& expected = fault.reference->fingerprint;
  const Fingerprint& got = fault.candidate->fingerprint;
  finding.measure = concat(count_nonfinite(got), " values against ", count_nonfinite(expected));
  if (fault.before_step || got.nonfinite() < expected.nonfinite()) return;
  finding.cause = Cause::Nonfinite;
  finding.message = "the candidate has NaNs or infinities where the reference has none";
  finding.fix = "look at what computes it: an overflow, or memory that nothing has written";
}

std::string device_of(const Record& record) {
  return record.device == kHost ? "cpu" : concat("cuda:", record.device);
}

std::string property(const Record& record, Mismatch mismatch) {
  if (mismatch == Mismatch::Shape) return "shape " + bracketed(record.shape);
  if (mismatch == Mismatch::DType) return concat("dtype ", info(record.dtype).name);
  if (mismatch == Mismatch::Device) return "device " + device_of(record);
  return record.requires_grad ? "requires_grad=True" : "requires_grad=False";
}

std::string describe_axis(const AxisError& axis, std::size_t number) {
  if (axis.affected == 1) return concat("only index ", axis.first, " of axis ", number);
  return concat(axis.affected, " of ", axis.size, " indices of axis ", number, " (", axis.first,
                " to ", axis.last, ")");
}

std::string summarize(const Outcome& fault, const Comparison& comparison) {
  std::size_t compared = 0;
  std::size_t faulty = 0;
  bool bitwise = true;
  bool any_earlier = false;
  for (const Outcome& outcome : comparison.outcomes) {
    if (outcome.step < fault.step) {
      any_earlier = true;
      bitwise = bitwise && outcome.bitwise;
    } else if (outcome.step == fault.step && outcome.before_step == fault.before_step) {
      ++compared;
      faulty += outcome.faulty() ? 1 : 0;
    }
  }
  const std::string count =
      concat(faulty, " of ", counted(compared, "tensor"), " differ", faulty == 1 ? "s" : "");
  if (!any_earlier)
    return concat(count, fault.before_step ? " before" : " in", " step ", fault.step);
  return concat(bitwise ? "equal bit for bit" : "within tolerance", " through step ",
                fault.step - 1, ", then ", count);
}

}  // namespace

Finding describe_divergence(const Outcome& fault, const Comparison& comparison, bool has_graph) {
  Finding finding;
  finding.step = fault.step;
  finding.site = fault.site();
  finding.summary = summarize(fault, comparison);
  finding.evidence = {{"reference", record_json(fault.reference)},
                      {"candidate", record_json(fault.candidate)}};
  name_phase(fault, comparison, has_graph, finding);
  if (!fault.whole()) {
    describe_absence(fault, comparison, has_graph, finding);
  } else if (fault.mismatch == Mismatch::Nonfinite) {
    describe_nonfinite(fault, finding);
  } else if (fault.mismatch != Mismatch::Values) {
    finding.measure = concat(property(*fault.candidate, fault.mismatch), " against ",
                             property(*fault.reference, fault.mismatch));
    finding.message = "the candidate has " + finding.measure + " in the reference";
  } else {
    finding.measure = "relative error " + scientific(fault.error);
    if (fault.drift > 0) {
      finding.measure += ", which changes the norm by " + scientific(fault.drift);
      finding.evidence["norm_change"] = fault.drift;
    }
    if (fault.limit > 0 && fault.drift == 0 && fault.error > fault.limit)
      finding.measure += " against a limit of " + scientific(fault.limit);
    if (fault.is_local) finding.evidence["local"] = true;
    finding.relative_error = fault.error;
    finding.evidence["limit"] = number(fault.limit);
  }
  return finding;
}

Finding describe_failure(const Failure& failure, const Facts& facts) {
  const bool is_compiled = facts.compilation.graphs > 0 || facts.capture() == Capture::Compiled;
  Finding finding;
  finding.cause = Cause::NotCapturable;
  finding.step = failure.step;
  finding.source = failure.source;
  finding.place = {Place::Part::End};
  finding.stands_alone = true;
  finding.summary = failure.step ? concat("the candidate stopped in step ", *failure.step)
                                 : "the candidate stopped outside a step";
  finding.message = failure.message;
  finding.fix = failure.fix;
  if (finding.fix.empty() && !is_compiled && !facts.captures && facts.replays.empty()) {
    finding.fix = "the reference ran without this error; look at what only the candidate does";
  } else if (finding.fix.empty()) {
    finding.fix =
        concat("the reference ran without this error; ",
               is_compiled ? "keep this code out of the graph with torch.compiler.disable"
                           : "keep host syncs and changing shapes out of the captured code");
  }
  finding.evidence["traceback"] = failure.traceback;
  if (!failure.fix.empty()) return finding;
  std::vector<Detail>& shown = finding.details;
  std::istringstream lines(failure.traceback);
  for (std::string line; std::getline(lines, line);) shown.push_back({"", line});
  constexpr std::ptrdiff_t kAtEachEnd = 20;  // The compiler's frames run to hundreds of lines.
  if (const std::ptrdiff_t cut = std::ssize(shown) - 2 * kAtEachEnd; cut > 1) {
    shown.erase(shown.begin() + kAtEachEnd + 1, shown.end() - kAtEachEnd);
    shown[kAtEachEnd].text = concat("... ", cut, " more lines are in evidence.traceback ...");
  }
  return finding;
}

void add_error_map(Finding& finding, const ErrorMap& map) {
  Json worst = Json::array();
  for (const ElementError& element : map.worst) {
    worst.push_back({{"index", element.index},
                     {"reference", number(element.reference)},
                     {"candidate", number(element.candidate)}});
  }
  Json axes = Json::array();
  std::vector<std::string> spread;
  for (const AxisError& axis : map.axes) {
    axes.push_back({{"size", axis.size},
                    {"affected", axis.affected},
                    {"first", axis.first},
                    {"last", axis.last},
                    {"bin", axis.bin},
                    {"error", numbers(axis.error)}});
    if (axis.affected < axis.size) spread.push_back(describe_axis(axis, axes.size() - 1));
  }
  finding.evidence["values"] = {
      {"elements", map.elements}, {"differing", map.differing}, {"worst", worst}, {"axes", axes}};
  if (map.worst.empty()) return;
  Json tiles = Json::array();
  for (const std::vector<double>& row : map.tiles.error) tiles.push_back(numbers(row));
  finding.evidence["values"]["tiles"] = {
      {"rows", map.tiles.rows}, {"columns", map.tiles.columns}, {"error", tiles}};

  const ElementError& first = map.worst.front();
  finding.details.push_back(
      {"values", concat(map.differing, " of ", counted(map.elements, "element"),
                        " differ, most at ", bracketed(first.index), ": ", std::setprecision(9),
                        first.candidate, " against ", first.reference, " in the reference")});
  if (!spread.empty()) finding.details.push_back({"within", join(spread, "; ")});
}

}  // namespace gradaudit
