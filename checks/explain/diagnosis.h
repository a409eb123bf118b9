// What op tapes say of a fault, and the words that causes share.
#pragma once

#include <optional>
#include <string>

#include "checks/explain/timeline.h"
#include "checks/report/finding.h"

namespace gradaudit {

struct Diagnosis {
  std::optional<Cause> cause;  // Absent if the tapes show only where the difference starts.
  // Whether this is a fault however small its effect so far. Otherwise it may be rounding.
  bool certain = false;
  std::optional<Source> source;
  std::string message;
  std::string fix;
  Json evidence = Json::object();
  std::vector<Detail> details;
  bool ends_in_graph = false;  // Without a cause: whether the difference starts in a replay.
};

using MaybeDiagnosis = std::optional<Diagnosis>;

// The same tensor in both runs, with different values. For a tensor that ops read, the spots are
// inputs; for the ops that wrote it, outputs.
struct Scene {
  Spot reference;
  Spot candidate;
};

// "float32 [8, 16]"
std::string describe(const Use& use);

// "train.py:13   optimizer.step()"
std::string describe(const Source& source);

Json op_json(const Op& op);

// Adds "label  what, at train.py:13   code", if the line is known and is not the diagnosis's own.
void add_line(Diagnosis& diagnosis, const std::string& what, const std::optional<Source>& source);

// The first name that points at the storage; empty if none does.
std::string name_of(StorageId storage, const Bindings& bindings);

// Whether both are called from the same line, in the user's code and at its innermost.
bool same_call(const Op& one, const Op& other);

// Where a step makes the same call as `op`, or for a probe, reads the same site.
std::vector<std::size_t> find_calls(const Timeline& timeline, int step, const Op& op);

// The same output of the same call in the other run, if that step makes the call as often there.
std::optional<Spot> counterpart(const Spot& output, const Timeline& other);

// The input that an op copies unchanged into this output, if that is all it does.
std::optional<Spot> copied_from(const Spot& output);

void apply(const Diagnosis& diagnosis, Finding& finding);

}  // namespace gradaudit
