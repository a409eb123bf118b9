#include "checks/explain/diagnosis.h"

#include <algorithm>

#include "src/text.h"

namespace gradaudit {

std::string describe(const Use& use) {
  return concat(info(use.dtype).name, " ", bracketed(use.shape));
}

std::string describe(const Source& source) {
  return concat(source.file, ":", source.line, "   ", source.code);
}

Json op_json(const Op& op) {
  Json settings = Json::object();
  for (const Setting& setting : op.settings) settings[setting.name] = setting.text;
  return {{"op", op.name},
          {"arguments", settings},
          {"source", op.source ? Json(concat(op.source->file, ":", op.source->line)) : Json()}};
}

void add_line(Diagnosis& diagnosis, const std::string& what, const std::optional<Source>& source) {
  if (source && source != diagnosis.source) {
    diagnosis.details.push_back({"see", concat(what, " at ", describe(*source))});
  }
}

std::string name_of(StorageId storage, const Bindings& bindings) {
  for (const auto& [name, bound] : bindings.storages) {
    if (bound == storage) return name;
  }
  return "";
}

bool same_call(const Op& one, const Op& other) {
  return one.name == other.name && one.origin == other.origin && one.source == other.source;
}

std::vector<std::size_t> find_calls(const Timeline& timeline, int step, const Op& op) {
  std::vector<std::size_t> found;
  for (std::size_t at = 0; at < timeline.moments().size(); ++at) {
    const Moment& moment = timeline.moments()[at];
    if (moment.step == step && same_call(*moment.op, op) && moment.op->probe == op.probe) {
      found.push_back(at);
    }
  }
  return found;
}

std::optional<Spot> counterpart(const Spot& output, const Timeline& other) {
  const int step = output.moment().step;
  const std::vector<std::size_t> own = find_calls(*output.timeline, step, output.op());
  const std::vector<std::size_t> theirs = find_calls(other, step, output.op());
  if (own.size() != theirs.size()) return std::nullopt;
  const std::size_t at = theirs[std::ranges::find(own, output.at) - own.begin()];
  const std::vector<Use>& outputs = other.moments()[at].op->outputs;
  if (outputs.size() != output.op().outputs.size()) return std::nullopt;
  return Spot{&other, at, &outputs[output.use - output.op().outputs.data()]};
}

std::optional<Spot> copied_from(const Spot& output) {
  const Op& op = output.op();
  const bool copies =
      op.name == "aten.copy_" || op.name == "aten.clone" || op.name == "aten._to_copy";
  if (!copies || op.inputs.size() != 1) return std::nullopt;
  const Spot input = output.with(op.inputs[0]);
  return agree(input, output) ? std::optional(input) : std::nullopt;
}

void apply(const Diagnosis& diagnosis, Finding& finding) {
  if (diagnosis.cause) {
    finding.cause = diagnosis.cause;
    finding.message = diagnosis.message;
    finding.fix = diagnosis.fix;
    finding.is_certain = diagnosis.certain;
  }
  finding.source = diagnosis.source;
  finding.evidence.update(diagnosis.evidence);
  finding.details.insert(finding.details.begin(), diagnosis.details.begin(),
                         diagnosis.details.end());
}

}  // namespace gradaudit
