// Something overwrote a buffer that was still needed.
#include <algorithm>

#include "checks/causes/causes.h"
#include "src/text.h"

namespace gradaudit::causes {
namespace {

// Whether the op's output owes nothing to what its storage held.
bool replaces(const Spot& writer) {
  return std::ranges::count(writer.op().inputs, writer.use->storage, &Use::storage) == 0;
}

Diagnosis overwritten(const Spot& reader, const Spot& writer) {
  const bool by_replay = writer.in_graph();
  Diagnosis diagnosis{
      .cause = Cause::OverwrittenBuffer,
      .certain = true,
      .source = reader.op().source,
      .message = concat("a ", describe(*reader.use), " is read after ",
                        by_replay ? "a later replay" : "the input of a later call",
                        " has overwritten it; eager reads the earlier values"),
      .fix = reader.in_graph()
                 ? "a graph has one set of buffers: finish with each call, backward included, "
                   "before the next, or capture the function once for each call"
                 : "clone a graph's result before the next replay",
      .evidence = {{"overwritten_by", op_json(writer.op())}}};
  add_line(diagnosis, "it is written by " + writer.op().name, writer.op().source);
  return diagnosis;
}

}  // namespace

MaybeDiagnosis overwritten_result(const Scene& read) {
  const auto last = read.candidate.writer();
  if (!last || !(last->in_graph() || read.candidate.in_graph())) return {};
  if (last->in_graph() && read.candidate.in_graph() &&
      last->op().graph == read.candidate.op().graph &&
      last->moment().replay == read.candidate.moment().replay) {
    return {};  // The graph's own data flow.
  }
  const auto eager = read.reference.writer();
  // Eager's tensor is older than the tapes, and the graph has written the candidate's since.
  if (!eager && last->in_graph() && !read.candidate.in_graph() &&
      read.candidate.timeline->is_graph_memory(read.candidate.use->storage)) {
    return overwritten(read.candidate, *last);
  }
  if (!eager || agree(*last, *eager)) return {};
  // Eager may have updated it too, by less than its type holds.
  const bool is_updated = !eager->use->argument.empty();
  bool replaced = replaces(*last);
  for (auto earlier = last->writer(); earlier; earlier = earlier->writer()) {
    // A value that merely recurs was written in another step than eager's.
    if (replaced && agree(*earlier, *eager) &&
        (earlier->moment().step == eager->moment().step || !(earlier->in_graph() || is_updated))) {
      return overwritten(read.candidate, *last);
    }
    replaced = replaced || replaces(*earlier);
  }
  return {};
}

MaybeDiagnosis clobbered_memory(const Scene& read) {
  const auto writer = read.candidate.writer();
  const auto eager = read.reference.writer();
  if (!writer || !eager || !agree(*writer, *eager) || !writer->in_graph()) return {};
  if (!same_window(*writer->use, *read.candidate.use) || !agree(*eager, read.reference)) return {};
  // No op names this storage in between, so another tensor must share its memory.
  const auto& moments = read.candidate.timeline->moments();
  for (std::size_t at = read.candidate.at; at-- > writer->at;) {
    const Op& op = *moments[at].op;
    if (moments[at].replay == 0 || op.graph == writer->op().graph ||
        (read.candidate.in_graph() && op.graph == read.candidate.op().graph)) {
      continue;
    }
    Diagnosis diagnosis{
        .cause = Cause::OverwrittenBuffer,
        .certain = true,
        .source = read.candidate.op().source,
        .message =
            concat("a ", describe(*read.candidate.use), " from graph ", writer->op().graph + 1,
                   " changed while graph ", op.graph + 1, " replayed, before it was read"),
        .fix =
            "replay graphs that share a memory pool in the order of their capture, clone what "
            "must outlive another's replay, or give each its own pool",
        .evidence = {{"made_by", op_json(writer->op())}}};
    add_line(diagnosis, "it is written by " + writer->op().name, writer->op().source);
    return diagnosis;
  }
  return {};
}

MaybeDiagnosis pinned_source(const Scene& read) {
  const auto arrival = read.candidate.writer();
  if (!arrival || arrival->use->on_host || !same_window(*arrival->use, *read.candidate.use))
    return {};
  const Op& copy = arrival->op();
  if (copy.name != "aten.copy_" && copy.name != "aten._to_copy") return {};
  if (copy.inputs.size() != 1 || !copy.inputs[0].on_host || !differ(*arrival, read.reference))
    return {};
  const Spot source = arrival->with(copy.inputs[0]);
  const auto filled = source.writer();
  if (!filled || !agree(*filled, read.reference)) {
    if (!is_unrefreshed(source)) return {};
    return Diagnosis{.cause = Cause::StaleInput,
                     .certain = true,
                     .source = copy.source,
                     .message = "the graph copies from a host buffer that nothing has refreshed",
                     .fix = "copy new values into the captured pinned tensor"};
  }
  // The buffer was right when the copy was enqueued, and what arrived is what the host wrote later.
  const auto& moments = source.timeline->moments();
  for (std::size_t at = source.at + 1; at < moments.size(); ++at) {
    for (const Use& output : moments[at].op->outputs) {
      if (moments[at].op->is_view || output.storage != source.use->storage) continue;
      Diagnosis diagnosis{
          .cause = Cause::OverwrittenBuffer,
          .certain = true,
          .source = moments[at].op->source,
          .message = "the host rewrites a pinned buffer before the device has copied from it",
          .fix =
              "wait for an event recorded after the copy before rewriting the buffer, or take "
              "turns between two buffers",
          .evidence = {{"copy", op_json(copy)}}};
      add_line(diagnosis, "the copy is enqueued", copy.source);
      return diagnosis;
    }
  }
  return {};
}

}  // namespace gradaudit::causes
