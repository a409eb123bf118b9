// Work that eager does is missing from the replay.
#include <algorithm>

#include "checks/causes/causes.h"
#include "src/text.h"

namespace gradaudit::causes {

Diagnosis skipped_hook(const Op& op) {
  return {.cause = Cause::UncapturedWork,
          .source = op.source,
          .message = concat("eager runs ", op.name, " in a hook, and a replay calls no hooks"),
          .fix =
              "register the hook before the capture and keep all its work on the device, or do "
              "that work outside the graph",
          .evidence = {{"only_in_eager", op_json(op)}}};
}

MaybeDiagnosis escaped_op(const Scene& read) {
  const Spot& spot = read.candidate;
  const auto writer = spot.writer();
  const auto eager = read.reference.writer();
  if (!eager || (writer && writer->in_graph() && writer->op().name == eager->op().name)) return {};
  for (const Op& op : spot.timeline->tape().ops) {
    const auto output = std::ranges::find(op.outputs, spot.use->storage, &Use::storage);
    if (!op.escaped || op.is_view || output == op.outputs.end() || op.name != eager->op().name)
      continue;
    return Diagnosis{
        .cause = Cause::UncapturedWork,
        .certain = true,
        .source = op.source,
        .message = concat(op.name, " ran once, during the capture, ",
                          output->on_host ? "on the CPU" : "on a stream that was not capturing",
                          ", and no replay repeats it"),
        .fix = output->on_host
                   ? "keep that tensor on the device, or update it outside the graph"
                   : "fork that stream from the capture with side.wait_stream(current), "
                     "and join it again with current.wait_stream(side)",
        .evidence = {{"escaped", op_json(op)}}};
  }
  return {};
}

MaybeDiagnosis idle_host_state(const Outcome& fault, const Scene& read) {
  // gradaudit makes a tensor of such a number each time that it reads it.
  const auto made = read.candidate.writer();
  if (!made || made->in_graph() || made->op().name != "aten.lift_fresh") return {};
  const auto before = read.candidate.timeline->probe(fault.site(), fault.step - 1, -1);
  if (!before || !agree(*before, read.candidate) || read.candidate.moment().bindings == nullptr)
    return {};
  return Diagnosis{
      .cause = Cause::UncapturedWork,
      .certain = true,
      .message = concat(
          fault.site().name,
          " is a Python number that eager advances, and a replay runs no Python, not even hooks"),
      .fix = "advance it outside the captured code, or keep it in a tensor on the device"};
}

MaybeDiagnosis work_outside_aten(const Scene& read) {
  const auto eager = read.reference.writer();
  if (!eager || !same_window(*eager->use, *read.reference.use)) return {};
  // An allocation has no fingerprint, so whatever is read from it was written unseen.
  const auto changed_unseen = [](const Spot& writer, const Spot& reader) {
    return writer.fingerprint() == nullptr ? writer.op().inputs.empty() : differ(writer, reader);
  };
  const auto writer = read.candidate.writer();
  if (!writer || !writer->in_graph() || !changed_unseen(*eager, read.reference)) return {};
  if (differ(*writer, *eager) || differ(*writer, read.candidate)) return {};
  Diagnosis diagnosis{
      .cause = Cause::UncapturedWork,
      .certain = writer->fingerprint() != nullptr,
      .source = read.candidate.op().source,
      .message =
          concat("in eager, something that is no ATen op writes a ", describe(*read.reference.use),
                 " after ", eager->op().name, "; a replay does not write the same"),
      .fix =
          "launch custom kernels on the current stream, and keep NumPy and other host code out "
          "of the graph",
      .evidence = {{"after", op_json(eager->op())}}};
  add_line(diagnosis, "it is made", eager->op().source);
  return diagnosis;
}

}  // namespace gradaudit::causes
