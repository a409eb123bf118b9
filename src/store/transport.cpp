#include "src/store/transport.h"

#include "src/store/fields.h"
#include "src/store/step_file.h"

namespace gradaudit::store {

template <>
struct Fields<LogLimits> {
  static void each(auto& limits, auto field) {
    field("records", limits.records);
    field("value_bytes", limits.value_bytes);
    field("value_replays", limits.value_replays);
  }
};

template <>
struct Fields<Jitter> {
  static void each(auto& jitter, auto field) {
    field("seed", jitter.seed);
    field("mirrored", jitter.mirrored);
    field("first_step", jitter.first_step);
  }
};

template <>
struct Fields<Variant> {
  static void each(auto& variant, auto field) {
    field("capturing_steps", variant.capturing_steps);
    field("without_dropout", variant.without_dropout);
  }
};

template <>
struct Fields<RunPlan> {
  static void each(auto& plan, auto field) {
    field("role", plan.role);
    field("purpose", plan.purpose);
    field("last_step", plan.last_step);
    field("keep", plan.keep);
    field("keep_step", plan.keep_step);
    field("limits", plan.limits);
    field("jitter", plan.jitter);
    field("variant", plan.variant);
    field("stage", plan.stage);
    field("tape_captures", plan.tape_captures);
    field("tape_from", plan.tape_from);
  }
};

template <>
struct Fields<Use> {
  static void each(auto& use, auto field) {
    field("argument", use.argument);
    field("position", use.position);
    field("storage", use.storage);
    field("offset", use.offset);
    field("shape", use.shape);
    field("strides", use.strides);
    field("dtype", use.dtype);
    field("on_host", use.on_host);
    field("slot", use.slot);
  }
};

template <>
struct Fields<Setting> {
  static void each(auto& setting, auto field) {
    field("name", setting.name);
    field("text", setting.text);
    field("type", setting.type);
  }
};

template <>
struct Fields<Op> {
  static void each(auto& op, auto field) {
    field("name", op.name);
    field("overload", op.overload);
    field("settings", op.settings);
    field("inputs", op.inputs);
    field("outputs", op.outputs);
    field("source", op.source);
    field("origin", op.origin);
    field("probe", op.probe);
    field("graph", op.graph);
    field("escaped", op.escaped);
    field("is_view", op.is_view);
    field("is_random", op.is_random);
    field("in_hook", op.in_hook);
    field("in_backward", op.in_backward);
    field("stream", op.stream);
  }
};

template <>
struct Fields<Bindings> {
  static void each(auto& bindings, auto field) {
    field("storages", bindings.storages);
    field("flags", bindings.flags);
  }
};

template <>
struct Fields<TapedGraph> {
  static void each(auto& graph, auto field) {
    field("ops", graph.ops);
    field("stream", graph.stream);
    field("before", graph.before);
    field("after", graph.after);
  }
};

template <>
struct Fields<Event> {
  static void each(auto& event, auto field) {
    field("type", event.type);
    field("index", event.index);
    field("step", event.step);
    field("inside_step", event.inside_step);
    field("replay", event.replay);
    field("bindings", event.bindings);
    field("stream", event.stream);
  }
};

template <>
struct Fields<FreedUse> {
  static void each(auto& freed, auto field) {
    field("storage", freed.storage);
    field("op", freed.op);
    field("step", freed.step);
  }
};

template <>
struct Fields<Fingerprint> {
  static void each(auto& print, auto field) {
    field("hash", print.hash);
    field("nonfinite_hash", print.nonfinite_hash);
    field("mask_hash", print.mask_hash);
    field("nans", print.nans);
    field("infinities", print.infinities);
    field("masked", print.masked);
    field("norm", print.norm);
    field("unmasked_norm", print.unmasked_norm);
    field("largest", print.largest);
    field("sketch", print.sketch);
    field("mask_sketch", print.mask_sketch);
  }
};

template <>
struct Fields<Tape> {
  static void each(auto& tape, auto field) {
    field("ops", tape.ops);
    field("graphs", tape.graphs);
    field("freed", tape.freed);
    field("events", tape.events);
    field("fingerprints", tape.fingerprints);
    field("released", tape.released);
  }
};

}  // namespace gradaudit::store

namespace gradaudit {
namespace {

using store::Json;

// CBOR, unlike JSON text, keeps NaNs and every byte of a name.
std::string to_bytes(const Json& json) {
  std::string bytes;
  Json::to_cbor(json, bytes);
  return bytes;
}

}  // namespace

std::string pack(const RunPlan& plan) {
  return to_bytes(store::encode(plan));
}

RunPlan unpack_plan(std::string_view bytes) {
  return store::decoded<RunPlan>(Json::from_cbor(bytes));
}

std::string pack(const Trace& trace) {
  Json steps = Json::array({store::encode_step({0, trace.start}, trace)});
  for (const Step& step : trace.steps) steps.push_back(store::encode_step(step, trace));
  return to_bytes({{"steps", std::move(steps)}, {"tape", store::encode(trace.tape)}});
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
  store::decode(json.at("tape"), trace.tape);
  return trace;
}

}  // namespace gradaudit
