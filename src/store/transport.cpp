#include "src/store/transport.h"

#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "src/store/step_file.h"

// nlohmann/json 3.11 does not know std::optional.
template <typename Value>
struct nlohmann::adl_serializer<std::optional<Value>> {
  static void to_json(json& out, const std::optional<Value>& value) {
    out = value ? json(*value) : json();
  }
  static void from_json(const json& in, std::optional<Value>& value) {
    if (!in.is_null()) value = in.get<Value>();
  }
};

template <>
struct nlohmann::adl_serializer<gradaudit::SharedSketch> {
  // As bytes, since a tape has tens of thousands. Most sketches of masks are all zeros.
  static void to_json(json& out, const gradaudit::SharedSketch& sketch) {
    using Bytes = std::array<std::uint8_t, sizeof(gradaudit::Sketch)>;
    if (*sketch == gradaudit::Sketch{}) return;
    const auto bytes = std::bit_cast<Bytes>(*sketch);
    out = json::binary({bytes.begin(), bytes.end()});
  }
  static void from_json(const json& in, gradaudit::SharedSketch& sketch) {
    if (in.is_null()) return;
    gradaudit::Sketch values{};
    const json::binary_t& bytes = in.get_binary();
    std::memcpy(values.data(), bytes.data(), std::min(bytes.size(), sizeof values));
    sketch = gradaudit::SharedSketch(values);
  }
};

namespace gradaudit {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Site, name, kind)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Source, file, line, code)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LogLimits, records, value_bytes, value_replays)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Jitter, number, audit_seed, first_step, least_eps)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Anchoring, last_step, sites, set)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Following, set, dither, uneven)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Deviation, error, scale, row, column)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Outliers, indices, count, share, rest, factor)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Measurement, step, site, occurrence, trail, eps, coarsest_eps,
                                   is_comparable, is_copy, is_of_change, was_replaced, candidate,
                                   eager, rows, columns, elements)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RunPlan, role, purpose, last_step, keep, keep_step, limits,
                                   note_layers, tape_captures, tape_from, stage, jitter,
                                   capturing_steps, without_dropout, writes, probe_losses,
                                   loss_factor, probe_input_grads, anchoring, following,
                                   saved_calls, shares_batches)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Use, argument, position, storage, offset, shape, strides, dtype,
                                   on_host, slot)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Setting, name, text, type)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Op, name, overload, settings, inputs, outputs, source, origin,
                                   probe, graph, escaped, is_view, is_random, in_hook, in_backward,
                                   stream)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Bindings, storages, flags)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TapedGraph, ops, stream, before, after)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Event, type, index, step, inside_step, replay, bindings, stream)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(FreedUse, storage, op, step)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Fingerprint, hash, nonfinite_hash, mask_hash, nans, infinities,
                                   masked, norm, unmasked_norm, largest, sketch, mask_sketch)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Tape, ops, graphs, freed, unwatched_writes, events, fingerprints,
                                   released)

namespace {

using Json = nlohmann::json;

// CBOR, unlike JSON text, keeps NaNs and every byte of a name.
std::string to_bytes(const Json& json) {
  std::string bytes;
  Json::to_cbor(json, bytes);
  return bytes;
}

}  // namespace

std::string pack(const RunPlan& plan) {
  return to_bytes(Json(plan));
}

RunPlan unpack_plan(std::string_view bytes) {
  return Json::from_cbor(bytes).get<RunPlan>();
}

std::string pack(const Trace& trace) {
  Json steps = Json::array({store::encode_step({0, trace.start}, trace)});
  for (const Step& step : trace.steps) steps.push_back(store::encode_step(step, trace));
  return to_bytes(
      {{"steps", std::move(steps)}, {"tape", trace.tape}, {"measurements", trace.measurements}});
}

Trace unpack_trace(std::string_view bytes) {
  const Json json = Json::from_cbor(bytes);
  Trace trace;
  for (const Json& file : json.at("steps")) {
    Step step = store::decode_step(file.get_ref<const std::string&>(), trace);
    trace.steps.push_back(std::move(step));
  }
  trace.start = std::move(trace.steps.at(0).records);
  trace.steps.erase(trace.steps.begin());
  json.at("tape").get_to(trace.tape);
  json.at("measurements").get_to(trace.measurements);
  return trace;
}

}  // namespace gradaudit
