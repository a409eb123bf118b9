// An op tape: the ATen calls of a run, with their numbers, storages and source lines.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "src/fingerprint.h"
#include "src/site.h"
#include "src/source.h"
#include "src/view.h"

namespace gradaudit {

// Names one storage for the whole run, even after it is freed.
using StorageId = std::uint64_t;

inline constexpr StorageId kNoStorage = 0;
inline constexpr int kNoGraph = -1;

// A tensor that an op reads or writes.
struct Use {
  std::string argument;  // Empty for a result.
  int position = -1;     // In a list of tensors.
  StorageId storage = 0;
  std::int64_t offset = 0;
  Shape shape;
  Shape strides;
  DType dtype = DType::Float32;
  bool on_host = false;    // Not on the device under audit.
  std::int64_t slot = -1;  // Under which its fingerprints are filed, if any were taken.
};

// An argument that is no tensor.
struct Setting {
  enum class Type : std::uint8_t { Real, Whole, Other };

  std::string name;
  std::string text;
  Type type = Type::Other;
};

struct Op {
  std::string name;  // "aten.add_"
  std::string overload;
  std::vector<Setting> settings;
  std::vector<Use> inputs;       // What it reads.
  std::vector<Use> outputs;      // What it writes; for a view, the view.
  std::optional<Source> source;  // The user's line; for a backward op, that of its forward.
  std::string origin;            // The innermost Python line, in whoever's code.
  std::optional<Site> probe;     // Set if this is a probe reading its one input.
  int graph = kNoGraph;          // The capture during which it was called.
  bool escaped =
      false;  // It ran during that capture, on the host or another stream, and only then.
  bool is_view = false;
  bool is_random = false;
  bool in_hook = false;
  bool in_backward = false;
  std::uint64_t stream = 0;
};

// Where watched names point at one moment.
struct Bindings {
  std::map<std::string, StorageId> storages;  // Such as "fc.weight", "fc.weight.grad", "rnn.state".
  std::map<std::string, bool> flags;          // Such as "fc.training", "fc.weight.requires_grad".
};

struct TapedGraph {
  std::vector<int> ops;
  std::uint64_t stream = 0;
  Bindings before;  // As its capture began,
  Bindings after;   // and as it ended.
};

struct Event {
  enum class Type : std::uint8_t { Op, Capture, Replay };

  Type type = Type::Op;
  int index = 0;  // Of the op or graph.
  int step = 0;   // Between two steps, the later.
  bool inside_step = false;
  int replay = 0;            // From 1.
  Bindings bindings;         // At a replay,
  std::uint64_t stream = 0;  // and on which stream.
};

// A graph was replayed after memory that it uses had been freed.
struct FreedUse {
  StorageId storage = 0;
  int op = 0;  // The first that uses it.
  int step = 0;
};

// "aten.lerp_ at train.py:21"
inline std::string name_of_call(const std::string& op, const Source& line) {
  return op + " at " + line.file + ":" + std::to_string(line.line);
}

struct Tape {
  std::vector<Op> ops;
  std::vector<TapedGraph> graphs;
  std::vector<FreedUse> freed;
  // The names of the captured calls which write a tensor that outlives the
  // step and that nothing watches.
  std::set<std::string> unwatched_writes;

  // The rest is filled only for the steps that a run's plan names.
  std::vector<Event> events;
  std::map<std::pair<std::int64_t, int>, Fingerprint> fingerprints;  // By slot and replay.
  std::map<StorageId, Source> released;  // The lines that dropped `.grad` tensors.
  std::uint64_t lost = 0;  // Fingerprints of one step that found no room. Then it has no events.
};

}  // namespace gradaudit
