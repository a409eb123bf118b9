// The result of an audit. docs/reports.md describes its JSON.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "checks/report/casebook.h"
#include "checks/report/coverage.h"
#include "checks/report/grid.h"

namespace gradaudit {

enum class Verdict : std::uint8_t { Pass, Fail, Inconclusive };

// The user's program. A loop is "train.py:train", and a script its command; empty where unknown.
struct Subject {
  std::string train;
  std::string reference;
  std::string torch;  // Its version.
};

// What an audit ran and compared, whatever came of it.
struct Survey {
  std::string title;  // "eager vs cuda_graph"
  Subject subject;
  std::string check;
  std::string backend;
  std::string device;
  bool has_reference = true;
  bool bitwise = false;
  double sensitivity = 0;
  bool has_measured_limits = false;  // Whether `auto` gave limits, and not only the config.
  Coverage coverage;
  Grid grid;
};

struct Report : Survey {
  Verdict verdict = Verdict::Inconclusive;
  std::string summary;
  std::vector<Finding> findings;
  std::vector<Finding> notes;
  std::vector<Obstacle> obstacles;
};

std::string_view name_of(Verdict verdict);

// The first line of the text report after the verdict, and the labelled lines below it.
std::string headline(const Report& report);
std::vector<Detail> lines_of(const Report& report);

std::string to_json(const Report& report);
std::string to_text(const Report& report);

}  // namespace gradaudit
