// The graph uses memory that was freed.
#include <algorithm>

#include "checks/causes/causes.h"
#include "src/text.h"

namespace gradaudit::causes {

Diagnosis freed_memory(const FreedUse& freed, const Tape& tape) {
  const Op& op = tape.ops.at(freed.op);
  const auto input = std::ranges::find(op.inputs, freed.storage, &Use::storage);
  const auto output = std::ranges::find(op.outputs, freed.storage, &Use::storage);
  const bool writes = output != op.outputs.end() && !op.is_view;
  const Use& use = input != op.inputs.end() ? *input : *output;
  const std::string name = name_of(freed.storage, tape.graphs.at(op.graph).before);
  Diagnosis diagnosis{
      .cause = Cause::FreedTensor,
      .certain = true,
      .source = op.source,
      .message = concat("the graph's ", op.name, writes ? " writes to a " : " reads a ",
                        describe(use), name.empty() ? "" : ", once " + name + ",",
                        " that was freed; its memory may go to any other tensor"),
      .fix = name.ends_with(".grad")
                 ? "set .grad to None before the capture, or never afterwards"
                 : "keep a reference to every tensor that the graph uses, and update it in place",
      .evidence = {{"op", op.name}, {"shape", use.shape}, {"freed_by_step", freed.step}}};
  if (const auto line = tape.released.find(freed.storage); line != tape.released.end()) {
    add_line(diagnosis, "it is dropped", line->second);
  }
  return diagnosis;
}

MaybeDiagnosis freed_buffer(const Scene& read) {
  const Tape& tape = read.candidate.timeline->tape();
  const auto freed = std::ranges::find(tape.freed, read.candidate.use->storage, &FreedUse::storage);
  return freed == tape.freed.end() ? MaybeDiagnosis() : freed_memory(*freed, tape);
}

}  // namespace gradaudit::causes
