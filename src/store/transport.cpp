#include "src/store/transport.h"

#include "src/store/packing.h"
#include "src/store/step_file.h"

namespace gradaudit {

// NOLINTBEGIN(misc-use-internal-linkage): they are found through their argument's namespace.
GRADAUDIT_MEMBERS(Site, name, kind)
GRADAUDIT_MEMBERS(Source, file, line, code)
GRADAUDIT_MEMBERS(LogLimits, records, value_bytes, value_replays, values_on_host)
GRADAUDIT_MEMBERS(Jitter, number, audit_seed, first_step, least_eps)
GRADAUDIT_MEMBERS(Anchoring, last_step, sites, set)
GRADAUDIT_MEMBERS(Following, set, dither, uneven, trusts_updates)
GRADAUDIT_MEMBERS(Inquiry, is_full, notes_mutations, protect, seeks_writer)
GRADAUDIT_MEMBERS(Segment, start, size)
GRADAUDIT_MEMBERS(Placement, whole, segments, term, terms, weight)
GRADAUDIT_MEMBERS(Split, parts, part_of_rank)
GRADAUDIT_MEMBERS(Placing, takes_whole, splits, cuts, notes_lines)
GRADAUDIT_MEMBERS(RunPlan, role, purpose, last_step, keep, keep_step, shelves_values, limits,
                  tape_records, note_layers, tape_captures, tape_from, writes, probe_losses,
                  probe_input_grads, anchoring, saved_calls, placing, stage, jitter, following,
                  capturing_steps, without_dropout, loss_factor, shares_batches, inquiry)

GRADAUDIT_MEMBERS(Deviation, error, scale, row, column)
GRADAUDIT_MEMBERS(Outliers, indices, count, share, rest, factor)
GRADAUDIT_MEMBERS(Measurement, step, site, occurrence, trail, is_far, eps, coarsest_eps,
                  is_comparable, is_copy, is_of_change, was_replaced, is_trusted, candidate, eager,
                  rows, columns, elements)

GRADAUDIT_MEMBERS(Trial, claimed, observed, noise, slack, step)
GRADAUDIT_MEMBERS(Portion, pattern, indices, count)
GRADAUDIT_MEMBERS(Derivative, position, name, form, floor, trials, part, unwritten, strides_error,
                  is_missing)
GRADAUDIT_MEMBERS(TriedFunction, name, modules, step, source, is_compiled, must_take_any_strides,
                  trouble, derivatives)
GRADAUDIT_MEMBERS(Mutation, what, key, step, site, function, source, error)
GRADAUDIT_MEMBERS(KeptUpdate, name, step, share, rate)
GRADAUDIT_MEMBERS(Answers, functions, mutations, writer, updates, other_optimizers, replacements)

GRADAUDIT_MEMBERS(Use, argument, position, storage, offset, shape, strides, dtype, on_host, slot)
GRADAUDIT_MEMBERS(Setting, name, text, type)
GRADAUDIT_MEMBERS(Op, name, overload, settings, inputs, outputs, source, origin, probe, graph,
                  escaped, is_view, is_random, in_hook, in_backward, stream)
GRADAUDIT_MEMBERS(Bindings, storages, flags)
GRADAUDIT_MEMBERS(TapedGraph, ops, stream, before, after)
GRADAUDIT_MEMBERS(Event, type, index, step, inside_step, replay, bindings, stream)
GRADAUDIT_MEMBERS(FreedUse, storage, op, step)
GRADAUDIT_MEMBERS(Tape, ops, graphs, freed, unwatched_writes, events, fingerprints, released, lost)
GRADAUDIT_MEMBERS(Shelved, file, offset, size)

GRADAUDIT_MEMBERS(Fingerprint, hash, nonfinite_hash, mask_hash, nans, infinities, masked, norm,
                  unmasked_norm, largest, sketch, mask_sketch)
GRADAUDIT_MEMBERS(Label, site, dtype, shape, device, requires_grad, graph, replay, order,
                  invocation, placement)
GRADAUDIT_MEMBERS(Update, settings, source, replayed, without_gradient)
GRADAUDIT_MEMBERS(Step, index, records, update)

void members_of(const Record& record, store::Packer& visit) {
  visit(static_cast<const Label&>(record), record.fingerprint, record.values, record.shelved);
}

void members_of(Record& record, store::Unpacker& visit) {
  visit(static_cast<Label&>(record), record.fingerprint, record.values, record.shelved);
}
// NOLINTEND(misc-use-internal-linkage)

std::string pack(const RunPlan& plan) {
  store::Packer packer;
  packer(plan);
  return std::move(packer.bytes);
}

RunPlan unpack_plan(std::string_view bytes) {
  return store::Unpacker(bytes).take<RunPlan>();
}

// Its facts go as they are stored, in the file of a step without records.
std::string pack(const Trace& trace) {
  store::Packer packer;
  packer(store::encode_step({}, trace), trace.tape, trace.measurements, trace.answers, trace.start,
         trace.steps);
  return std::move(packer.bytes);
}

Trace unpack_trace(std::string_view bytes) {
  store::Unpacker unpacker(bytes);
  Trace trace;
  store::decode_step(unpacker.take<std::string>(), trace);
  unpacker(trace.tape, trace.measurements, trace.answers, trace.start, trace.steps);
  return trace;
}

}  // namespace gradaudit
