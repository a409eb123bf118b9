#include "src/store/step_file.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <unordered_map>

#include "src/json.h"
#include "src/store/fields.h"
#include "src/store/files.h"
#include "src/store/safetensors.h"
#include "src/text.h"

namespace gradaudit::store {

// These names are part of the released format.

template <>
struct Fields<Failure> {
  static void each(auto& failure, auto field) {
    field("step", failure.step);
    field("message", failure.message);
    field("fix", failure.fix);
    field("source", failure.source);
    field("traceback", failure.traceback);
    field("is_of_emulation", failure.is_of_emulation);
  }
};

template <>
struct Fields<GraphBreak> {
  static void each(auto& graph_break, auto field) {
    field("source", graph_break.source);
    field("reason", graph_break.reason);
  }
};

template <>
struct Fields<Compilation> {
  static void each(auto& compilation, auto field) {
    field("graphs", compilation.graphs);
    field("graph_breaks", compilation.graph_breaks);
    field("skipped_cuda_graphs", compilation.skipped_cuda_graphs);
    field("graphs_run", compilation.graphs_run);
    field("backends", compilation.backends);
    field("breaks", compilation.breaks);
  }
};

template <>
struct Fields<Calls> {
  static void each(auto& calls, auto field) {
    field("compared", calls.compared);
    field("replays", calls.replays);
    field("other_replays", calls.other_replays);
    field("first_name", calls.first_name);
  }
};

template <>
struct Fields<AtenNodes> {
  static void each(auto& nodes, auto field) {
    field("names", nodes.names);
    field("source", nodes.source);
  }
};

template <>
struct Fields<Update> {
  static void each(auto& update, auto field) {
    field("settings", update.settings);
    field("source", update.source);
    field("replayed", update.replayed);
    field("without_gradient", update.without_gradient);
  }
};

template <>
struct Fields<RankLines> {
  static void each(auto& lines, auto field) {
    field("outside_autograd", lines.outside_autograd);
    field("unused_result", lines.unused_result);
    field("reduction", lines.reduction);
    field("scaling", lines.scaling);
  }
};

template <>
struct Fields<Segment> {
  static void each(auto& segment, auto field) {
    field("start", segment.start);
    field("size", segment.size);
  }
};

template <>
struct Fields<Placement> {
  static void each(auto& placement, auto field) {
    field("whole", placement.whole);
    field("segments", placement.segments);
    field("term", placement.term);
    field("terms", placement.terms);
    field("weight", placement.weight);
  }
};

template <>
struct Fields<Facts> {
  static void each(auto& facts, auto field) {
    field("backend", facts.backend);
    field("device", facts.device);
    field("rank", facts.rank);
    field("watched", facts.watched);
    field("is_script", facts.is_script);
    field("names", facts.names);
    field("results", facts.results);
    field("optimized", facts.optimized);
    field("replicas", facts.replicas);
    field("replays", facts.replays);
    field("functions", facts.functions);
    field("captures", facts.captures);
    field("asked_role", facts.asked_role);
    field("watched_late", facts.watched_late);
    field("limits", facts.limits);
    field("replay_steps", facts.replay_steps);
    field("asked_if_capturing", facts.asked_if_capturing);
    field("dropouts", facts.dropouts);
    field("dropouts_left_out", facts.dropouts_left_out);
    field("draws", facts.draws);
    field("hides_micro_batches", facts.hides_micro_batches);
    field("batch_norms", facts.batch_norms);
    field("compilation", facts.compilation);
    field("nodes_before", facts.nodes_before);
    field("nodes_after", facts.nodes_after);
    field("failure", facts.failure);
    field("refusals", facts.refusals);
    field("stopped", facts.stopped);
    field("open_step", facts.open_step);
    field("has_comm_hook", facts.has_comm_hook);
    field("samples", facts.samples);
    field("has_fixed_batches", facts.has_fixed_batches);
    field("models", facts.models);
    field("changed", facts.changed);
    field("used_compile_setting", facts.used_compile_setting);
    field("lines", facts.lines);
  }
};

template <>
struct Fields<Trace> {
  static void each(auto& run, auto field) {
    field("facts", run.facts);
    field("unreadable", run.unreadable);
    field("lost", run.lost);
    field("lost_values", run.lost_values);
  }
};

template <>
struct Fields<Label> {
  static void each(auto& label, auto field) {
    field("site", label.site);
    field("shape", label.shape);
    field("device", label.device);
    field("requires_grad", label.requires_grad);
    field("graph", label.graph);
    field("replay", label.replay);
    field("order", label.order);
    field("invocation", label.invocation);
  }
};

namespace {

constexpr std::size_t kCounts = 6;
constexpr std::size_t kNorms = 3;
constexpr std::size_t kMostDims = 64;
constexpr int kLargestNumber =
    1'000'000'000;  // Of a step or a count, so that sums cannot overflow.

template <typename Number>
std::string_view bytes_of(const Number* numbers, std::size_t count) {
  return {reinterpret_cast<const char*>(numbers), count * sizeof(Number)};
}

template <typename Row>
Row row_of(std::string_view matrix, std::size_t index) {
  require(index < matrix.size() / sizeof(Row), "a record points past its tensor");
  Row row;
  std::memcpy(&row, matrix.data() + index * sizeof row, sizeof row);
  return row;
}

// A tensor is often seen at several sites, and its sketch is stored once.
class SketchTable {
 public:
  std::size_t add(const double* sketch) {
    const auto [entry, added] = rows_.try_emplace(bytes_of(sketch, kBuckets), rows_.size());
    if (added) bytes_ += entry->first;
    return entry->second;
  }

  [[nodiscard]] const std::string& bytes() const { return bytes_; }

 private:
  std::unordered_map<std::string_view, std::size_t> rows_;  // Its keys lie in the records.
  std::string bytes_;
};

void check_shape(const Shape& shape) {
  double elements = 1;
  for (const std::int64_t size : shape) {
    elements *= static_cast<double>(std::max<std::int64_t>(size, 1));
    require(size >= 0 && elements <= 0x1p56 && shape.size() <= kMostDims, "a shape is impossible");
  }
}

Record decode_record(const Json& json, std::size_t index, const TensorFile& file) {
  Record record;
  decode<Label>(json, record);
  check_shape(record.shape);
  const std::optional<DType> dtype = dtype_named(json.at("dtype").get<std::string>());
  if (!dtype) throw TraceError("it is corrupt: a record has an unknown dtype");
  record.dtype = *dtype;

  const auto counts =
      row_of<std::array<std::uint64_t, kCounts>>(file.bytes_of("counts", "U64", kCounts), index);
  const auto norms =
      row_of<std::array<double, kNorms>>(file.bytes_of("norms", "F64", kNorms), index);
  require(norms[0] >= 0 && norms[1] >= 0 && norms[2] >= 0, "a norm is impossible");
  const auto sketch = [&file](const Json& row) {
    return row_of<Sketch>(file.bytes_of("sketches", "F64", kBuckets), decoded<std::size_t>(row));
  };
  record.fingerprint = {counts[0], counts[1], counts[2], counts[3], counts[4],
                        counts[5], norms[0],  norms[1],  norms[2]};
  record.fingerprint.sketch = SharedSketch(sketch(json.at("sketch")));
  if (json.contains("mask_sketch")) {
    const Sketch of_masks = sketch(json["mask_sketch"]);
    record.fingerprint.mask_sketch.assign(of_masks.begin(), of_masks.end());
  }
  return record;
}

Step decode_file(const TensorFile& file, Trace& run) {
  const Json json = parse_json(file.text);
  auto known = decoded<Trace>(json);
  std::int64_t replays = 0;
  for (const int count : known.facts.replays) replays += count < 0 ? kLargestNumber : count;
  require(replays < kLargestNumber, "a count of replays is impossible");

  Step step{decoded<int>(json.at("step"))};
  require(step.index >= 0 && step.index < kLargestNumber, "a step's number is impossible");
  decode(json.at("update"), step.update);
  const Json& records = json.at("records");
  require(records.is_array(), "its records are no list");
  if (records.size() > kMostRecords) {
    throw TraceError(concat("it has more than the limit of ", kMostRecords, " records"));
  }
  std::string_view values = file.bytes_of("values", "U8", 1);
  for (const Json& entry : records) {
    Record& record = step.records.emplace_back(decode_record(entry, step.records.size(), file));
    if (!entry.value("has_values", false)) continue;
    const std::size_t size = element_count(record.shape) * info(record.dtype).size;
    require(size <= values.size(), "a record's values are missing");
    const auto* first = reinterpret_cast<const std::byte*>(values.data());
    record.values = std::make_shared<std::vector<std::byte>>(first, first + size);
    values.remove_prefix(size);
  }
  const Json shards = json.value("shards", Json::array());
  require(shards.is_array() && shards.size() <= records.size(), "its shards are impossible");
  for (const Json& entry : shards) {
    Record& record = step.records.emplace_back(decode_record(entry, step.records.size(), file));
    const auto placement = decoded<Placement>(entry.at("placement"));
    check_shape(placement.whole);
    require(placement.is_valid() && placement.shape() == record.shape, "a placement is impossible");
    record.placement = std::make_shared<const Placement>(placement);
  }
  known.start = std::move(run.start);
  known.steps = std::move(run.steps);
  run = std::move(known);
  return step;
}

}  // namespace

std::string encode_step(const Step& step, const Trace& run) {
  if (step.records.size() > kMostRecords) {
    throw TraceError(concat("a step has over ", kMostRecords, " records; probe fewer sites"));
  }
  Json records = Json::array();
  std::vector<std::uint64_t> counts;
  std::vector<double> norms;
  SketchTable sketches;
  std::string values;
  // Shards have a list of their own, which a reader that knows none passes over.
  Json shards = Json::array();
  std::vector<std::reference_wrapper<const Record>> sorted(step.records.begin(),
                                                           step.records.end());
  std::ranges::stable_partition(sorted, [](const Record& record) { return !record.placement; });
  for (const Record& record : sorted) {
    const Fingerprint& print = record.fingerprint;
    Json& entry = (record.placement ? shards : records).emplace_back(encode<Label>(record));
    if (record.placement) entry["placement"] = encode(*record.placement);
    entry["dtype"] = info(record.dtype).name;
    entry["sketch"] = sketches.add((*print.sketch).data());
    if (!print.mask_sketch.empty()) entry["mask_sketch"] = sketches.add(print.mask_sketch.data());
    counts.insert(counts.end(), {print.hash, print.nonfinite_hash, print.mask_hash, print.nans,
                                 print.infinities, print.masked});
    norms.insert(norms.end(), {print.norm, print.unmasked_norm, print.largest});
    if (!record.values) continue;
    entry["has_values"] = true;
    values += bytes_of(record.values->data(), record.values->size());
  }
  Json json = encode(run);
  json["step"] = step.index;
  json["update"] = encode(step.update);
  json["records"] = std::move(records);
  if (!shards.empty()) json["shards"] = std::move(shards);
  return to_safetensors({dump_json(json),
                         {{"counts", "U64", kCounts, bytes_of(counts.data(), counts.size())},
                          {"norms", "F64", kNorms, bytes_of(norms.data(), norms.size())},
                          {"sketches", "F64", kBuckets, sketches.bytes()},
                          {"values", "U8", 1, values}}});
}

Step decode_step(std::string_view bytes, Trace& run) {
  try {
    return decode_file(from_safetensors(bytes), run);
  } catch (const Json::exception& error) {
    throw TraceError("it is corrupt: " + printable(error.what()));
  }
}

}  // namespace gradaudit::store
