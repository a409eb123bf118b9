// Makes op tapes by hand.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "src/tape.h"
#include "tests/records.h"

namespace gradaudit::testing {

// `content` stands for its values: tensors are equal if their contents are. It waits in the slot
// until the op is taped.
inline Use tensor(StorageId storage, int content, std::int64_t size = 4, std::int64_t offset = 0) {
  return {.storage = storage, .offset = offset, .shape = {size}, .strides = {1}, .slot = content};
}

// An output that is written in place.
inline Use into(Use use) {
  use.argument = "self";
  return use;
}

inline Use on_host(Use use) {
  use.on_host = true;
  return use;
}

inline Op op(const std::string& name, int line, std::vector<Use> inputs, std::vector<Use> outputs,
             std::vector<Setting> settings = {}) {
  for (std::size_t i = 0; i < inputs.size(); ++i) inputs[i].argument = i == 0 ? "self" : "other";
  return {.name = "aten." + name,
          .settings = std::move(settings),
          .inputs = std::move(inputs),
          .outputs = std::move(outputs),
          .source = Source{"train.py", line, name}};
}

inline Op with(bool Op::* flag, Op made, bool value = true) {
  made.*flag = value;
  return made;
}

inline constexpr int kProbeLine = 99;

inline Op probe(const Site& site, const Use& use) {
  Op made = op("probe", kProbeLine, {use}, {});
  made.probe = site;
  return made;
}

class Taping {
 public:
  // Step 1 until this is called.
  Taping& step(int index) {
    step_ = index;
    return *this;
  }

  Taping& run(const std::vector<Op>& ops) {
    for (const Op& one : ops) {
      const int index = add(one);
      file(one, tape.ops[index], 0);
      tape.events.push_back({Event::Type::Op, index, step_, true});
    }
    return *this;
  }

  // The first call for a graph captures it too. Later ones give the same ops other contents.
  Taping& replay(const std::vector<Op>& ops, int graph = 0) {
    if (graph == std::ssize(tape.graphs)) {
      tape.graphs.push_back({.before = captured_, .after = captured_});
      tape.events.push_back({Event::Type::Capture, graph, step_, true});
      replays_.push_back(0);
      for (Op one : ops) {
        one.graph = graph;
        tape.graphs[graph].ops.push_back(add(std::move(one)));
      }
    }
    const int number = ++replays_.at(graph);
    for (std::size_t i = 0; i < ops.size(); ++i) {
      file(ops[i], tape.ops[tape.graphs[graph].ops.at(i)], number);
    }
    tape.events.push_back({Event::Type::Replay, graph, step_, true, number, now_});
    return *this;
  }

  Taping& bind(Bindings at_capture, Bindings at_replay) {
    captured_ = std::move(at_capture);
    now_ = std::move(at_replay);
    return *this;
  }

  Tape tape;

 private:
  int add(Op one) {
    for (Use& use : one.inputs) use.slot = slots_++;
    for (Use& use : one.outputs) use.slot = slots_++;
    tape.ops.push_back(std::move(one));
    return static_cast<int>(tape.ops.size()) - 1;
  }

  void file(const Op& contents, const Op& taped, int replay) {
    for (const auto uses : {&Op::inputs, &Op::outputs}) {
      for (std::size_t i = 0; i < (taped.*uses).size(); ++i) {
        const Use& use = (contents.*uses).at(i);
        tape.fingerprints[{(taped.*uses)[i].slot, replay}] =
            fingerprint(normal(element_count(use.shape), use.slot));
      }
    }
  }

  Bindings captured_;
  Bindings now_;
  std::vector<int> replays_;
  std::int64_t slots_ = 0;
  int step_ = 1;
};

}  // namespace gradaudit::testing
