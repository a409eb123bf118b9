// A host number is fixed in the graph, and changes in eager.
#include <algorithm>
#include <set>

#include "checks/causes/causes.h"
#include "src/text.h"

namespace gradaudit::causes {
namespace {

constexpr std::size_t kNumbersShown = 3;

bool is_optimizer_op(const Op& op) {
  return op.origin.find("/optim/") != std::string::npos;
}

std::string fix_for(const Op& op, const Setting& setting) {
  if (setting.type == Setting::Type::Whole) {
    return "keep the number in a tensor on the device and update it in place; slice outside the "
           "graph, or capture one graph for each shape";
  }
  if (op.is_random) return "capture again when this probability changes";
  if (is_optimizer_op(op) && (setting.name.starts_with("beta") || setting.name == "weight_decay" ||
                              setting.name == "momentum")) {
    return "run the update outside the graph, or capture again when this changes";
  }
  if (is_optimizer_op(op)) return kFrozenRateFix;
  return "keep the number in a tensor on the device and update it in place";
}

// The first argument that both calls have, with different values.
std::pair<const Setting*, const Setting*> changed_setting(const Op& eager, const Op& replayed) {
  const auto find = [](const Op& op, const std::string& name) {
    const auto found = std::ranges::find(op.settings, name, &Setting::name);
    return found == op.settings.end() ? nullptr : &*found;
  };
  for (const Setting& frozen : replayed.settings) {
    const Setting* now = find(eager, frozen.name);
    if (now != nullptr && now->text != frozen.text) return {now, &frozen};
  }
  return {nullptr, nullptr};
}

std::string shortened(const std::string& text) {
  constexpr std::size_t kLongest = 48;
  return text.size() <= kLongest ? text : text.substr(0, kLongest) + "...";
}

}  // namespace

MaybeDiagnosis frozen_setting(const Scene& written) {
  const Op& eager = written.reference.op();
  const Op& replayed = written.candidate.op();
  const auto [now, frozen] = changed_setting(eager, replayed);
  if (!written.candidate.in_graph() || now == nullptr) return {};
  Diagnosis diagnosis{
      .cause = Cause::FrozenScalar,
      .certain = eager.origin == replayed.origin && eager.overload == replayed.overload,
      .source = replayed.source,
      .message = concat(replayed.name, " replays ", frozen->name, "=", shortened(frozen->text),
                        "; eager now passes ", shortened(now->text)),
      .fix = fix_for(replayed, *frozen),
      .evidence = {{"op", replayed.name},
                   {"argument", frozen->name},
                   {"replayed", frozen->text},
                   {"eager", now->text}}};
  // A flag or a dtype picks what an op does, and so does a dropout rate that eval() set to 0.
  const std::string mode = changed_mode(written.candidate);
  if (frozen->type == Setting::Type::Other || (replayed.is_random && !mode.empty())) {
    diagnosis.cause = Cause::FrozenBranch;
    diagnosis.certain = false;
    diagnosis.fix = "capture one graph for each mode, and pick between them outside";
    if (!mode.empty()) diagnosis.message += ", since " + mode;
  }
  return diagnosis;
}

MaybeDiagnosis frozen_index(const Scene& read) {
  Scene views = read;
  // Equal windows may be cut from unequal ones only in other storages, where writers explain it.
  while (!same_window(*views.reference.use, *views.candidate.use)) {
    const auto eager = views.reference.viewer();
    const auto replayed = views.candidate.viewer();
    if (!eager || !replayed || eager->op().name != replayed->op().name) return {};
    if (eager->op().inputs.empty() || replayed->op().inputs.empty()) return {};
    views = {eager->with(eager->op().inputs[0]), replayed->with(replayed->op().inputs[0])};
    // Sizes in a view of a differently shaped tensor only follow from that shape.
    if (views.reference.use->shape != views.candidate.use->shape) continue;
    if (auto diagnosis = frozen_setting({*eager, *replayed})) return diagnosis;
  }
  return {};
}

MaybeDiagnosis frozen_target(const Scene& read) {
  for (const bool in_eager : {true, false}) {
    const Spot& own = in_eager ? read.reference : read.candidate;
    const Timeline& other = *(in_eager ? read.candidate : read.reference).timeline;
    // Back through the writes of parts, as far as the last of the whole.
    Spot from = own;
    for (auto writer = from.writer(); writer; writer = from.writer()) {
      if (writer->use->argument.empty()) break;
      if (const auto twin = counterpart(*writer, other)) {
        const Scene targets = in_eager ? Scene{*writer, *twin} : Scene{*twin, *writer};
        if (auto diagnosis = frozen_index(targets)) return diagnosis;
      }
      if (element_count(writer->use->shape) >= element_count(own.use->shape)) break;
      from.at = writer->at;
    }
  }
  return {};
}

MaybeDiagnosis frozen_constant(const Scene& written) {
  const Op& op = written.candidate.op();
  if (!written.candidate.in_graph() || op.name != "aten.lift_fresh") return {};
  return Diagnosis{
      .cause = Cause::FrozenScalar,
      .certain = same_call(op, written.reference.op()),
      .source = op.source,
      .message = concat("the graph replays the ", describe(*written.candidate.use),
                        " that the host made at the capture; eager now makes other values"),
      .fix = "make the tensor outside the graph, and pass it as an argument",
      .evidence = {{"op", op.name}, {"shape", written.candidate.use->shape}}};
}

MaybeDiagnosis frozen_host_scalar(const Scene& read) {
  const Use& use = *read.candidate.use;
  if (!read.candidate.in_graph() || !use.on_host || !use.shape.empty()) return {};
  const Op& op = read.candidate.op();
  const double frozen = read.candidate.fingerprint()->largest;
  const double now = read.reference.fingerprint()->largest;
  return Diagnosis{
      .cause = Cause::FrozenScalar,
      .certain = same_call(op, read.reference.op()),
      .source = op.source,
      .message = concat(op.name, " took the CPU tensor ", use.argument, " by value, at a size of ",
                        frozen, "; in eager it is now ", now),
      .fix = "keep that tensor on the device and update it in place",
      .evidence = {{"op", op.name}, {"argument", use.argument}}};
}

std::optional<Finding> frozen_numbers_note(const Tape& tape) {
  // Numerical guards and neutral values are nobody's schedule.
  const auto is_constant = [](const Setting& setting) {
    static const std::set<std::string> plain = {"0.0", "1.0", "-1.0", "inf", "-inf"};
    return setting.type != Setting::Type::Real || plain.contains(setting.text) ||
           setting.name.starts_with("eps") || setting.name == "scale";
  };
  std::vector<std::pair<const Op*, const Setting*>> numbers;
  std::set<std::string> seen;
  for (const Op& op : tape.ops) {
    for (const Setting& setting : op.settings) {
      if (op.graph == kNoGraph || op.escaped || is_constant(setting)) continue;
      // A backward op repeats its forward's number, on its forward's line.
      if (seen.insert(describe(op.source.value_or(Source{})) + setting.text).second) {
        numbers.emplace_back(&op, &setting);
      }
    }
  }
  if (numbers.empty()) return {};
  std::ranges::stable_partition(numbers,
                                [](const auto& one) { return is_optimizer_op(*one.first); });

  Finding note{.source = numbers[0].first->source,
               .fix = "if one of them is to change, keep it in a tensor on the device"};
  std::vector<std::string> texts;
  for (const auto& [op, setting] : numbers) {
    texts.push_back(concat(op->name, " ", setting->name, "=", shortened(setting->text)));
    Json entry = op_json(*op);
    entry.erase("arguments");
    entry.update({{"argument", setting->name}, {"value", setting->text}});
    note.evidence["frozen"].push_back(std::move(entry));
  }
  note.message = "host numbers are frozen into the graph, and no schedule will change them: " +
                 list_some(texts, kNumbersShown);
  return note;
}

}  // namespace gradaudit::causes
