// The audit of one step of a live run. docs/guard.md gives the method.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "checks/audit.h"

namespace gradaudit {

// A number or a switch that had another value in the run's first calls, when graphs are captured.
struct Drift {
  std::string name;
  std::string then;
  std::string now;
  bool is_switch = false;
  std::function<Trace()> rewound;  // Runs the reference with the old value. It may be null.
};

// What a front knows of a live run. Each is asked only if something differs.
struct History {
  std::function<bool()> draws_otherwise;  // Both steps drew from a generator, and not as often.
  std::function<std::vector<Drift>()> drifts;
  std::function<std::set<std::string>()> moved;  // The tensors with new addresses.
  std::function<void()> note_leak;  // Told that the reference changes what is not put back.
};

// What noise runs have shown in an earlier check. They take most of a check's time.
struct KnownRounding {
  std::map<Site, double> limits;
  int uses = 0;
};

// The runner's first candidate is the live step. No run has probes in its modules.
Report audit_live(const Config& config, const Runner& runner, const History& history,
                  KnownRounding& known);

}  // namespace gradaudit
