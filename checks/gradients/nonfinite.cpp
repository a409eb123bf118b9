#include "checks/gradients/nonfinite.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "src/text.h"

namespace gradaudit {
namespace {

// The first parameter, or state of one, that an update left with more of them than it had.
std::optional<std::pair<int, Site>> first_spoiled(const Trace& run) {
  std::unordered_map<std::string_view, std::uint64_t> before;
  for (const Record& record : run.start) before[record.site.name] = record.fingerprint.nonfinite();
  for (const Step& step : run.steps) {
    for (const Record& record : step.records) {
      const std::string& name = record.site.name;
      const bool learns =
          record.requires_grad || run.facts.optimized.contains(name.substr(0, name.rfind(':')));
      if (record.site.kind == Kind::State && learns &&
          record.fingerprint.nonfinite() > before[name]) {
        return std::pair(step.index, record.site);
      }
    }
  }
  return std::nullopt;
}

// These put infinities there on purpose, as masks.
bool only_fills(const Op& op) {
  constexpr auto kWords = std::to_array<std::string_view>(
      {"fill", "full", "where", "scalar_tensor", "lift_fresh", "pad"});
  return std::ranges::any_of(
      kWords, [&op](std::string_view word) { return op.name.find(word) != std::string::npos; });
}

// Of an op on lists, only the tensors at the same position belong together.
std::optional<Spot> input_with(const Spot& output, std::uint64_t Fingerprint::* count) {
  const bool is_for_each = output.op().name.find("._f") != std::string::npos;
  for (const Use& use : output.op().inputs) {
    if (is_for_each && use.position >= 0 && use.position != output.use->position) continue;
    const Fingerprint* seen = output.with(use).fingerprint();
    if (seen != nullptr && seen->*count > 0) return output.with(use);
  }
  return std::nullopt;
}

struct Trail {
  std::optional<Spot> maker;   // The output of the earliest op on it.
  std::optional<Spot> reader;  // An input that no op made so, if the trail ends there.
};

// Follows NaNs back, and then the infinities that made them, unless those are a mask's.
Trail follow(Spot spot) {
  Trail trail;
  std::optional<Spot> first_nan;
  while (true) {
    const std::optional<Spot> writer = spot.writer();
    const Fingerprint* written = writer ? writer->fingerprint() : nullptr;
    if (!writer || written == nullptr || written->nonfinite() == 0)
      return first_nan ? Trail{first_nan} : Trail{trail.maker, spot};
    trail.maker = writer;
    std::optional<Spot> input =
        written->nans > 0 ? input_with(*writer, &Fingerprint::nans) : std::nullopt;
    if (!input && written->nans > 0) first_nan = writer;
    if (!input) input = input_with(*writer, &Fingerprint::infinities);
    if (!input) return first_nan && only_fills(writer->op()) ? Trail{first_nan} : trail;
    spot = *input;
  }
}

void name_origin(const Trail& trail, Finding& finding) {
  const std::optional<Spot>& origin = trail.reader ? trail.reader : trail.maker;
  if (!origin) return;
  const Spot& spot = *origin;
  const Op& op = spot.op();
  const char* what = spot.fingerprint()->nans > 0 ? "a NaN" : "an infinity";
  finding.source = op.source;
  finding.evidence["op"] = op_json(op);
  if (trail.reader) {
    finding.message = concat(op.name, " reads ", what,
                             " that no op made: it is in the data, or a custom kernel wrote it");
    return;
  }
  finding.message =
      concat(op.name, " makes ", what, op.in_backward ? " in the backward of this line" : "",
             ", which reaches an update");
  for (const Use& use : op.inputs) {
    const Fingerprint* seen = spot.with(use).fingerprint();
    if (seen == nullptr || use.position > 0) continue;
    finding.details.push_back(
        {"input", concat(use.argument, ": ", describe(use), ", as large as ",
                         seen->infinities > 0 ? "infinity" : scientific(seen->largest))});
  }
}

}  // namespace

std::optional<Finding> find_nonfinite(const Trace& run, Explainer& explainer) {
  const auto spoiled = first_spoiled(run);
  if (!spoiled) return std::nullopt;
  const auto& [index, state] = *spoiled;
  const std::vector<Record>& records = run.find_step(index)->records;
  // An infinity in the forward is usually a mask.
  const auto first = std::ranges::find_if(records, [](const Record& record) {
    const Fingerprint& seen = record.fingerprint;
    return is_forward(record.site.kind) ? seen.nans > 0 : seen.nonfinite() > 0;
  });
  Finding finding{.cause = Cause::Nonfinite,
                  .step = index,
                  .site = first->site,
                  .place = {.record = first - records.begin()},
                  .summary = concat("the update of step ", index, " is not finite"),
                  .message = "this is the first tensor with a NaN or an infinity",
                  .fix = "keep that op's inputs within its range, or compute it in a wider type",
                  .evidence = {{"state", state.name}}};
  if (const Tape* tape = explainer.tape(Role::Candidate, index)) {
    const Timeline timeline(*tape);
    const std::optional<Spot> end = timeline.probe(state, index, -1);
    if (end && end->fingerprint() != nullptr && end->fingerprint()->nonfinite() > 0) {
      name_origin(follow(*end), finding);
    } else {
      finding.details.push_back({"rerun", "it was finite when the step ran again, uncompiled"});
    }
  }
  return finding;
}

}  // namespace gradaudit
