// The result of an audit. docs/reports.md describes its JSON.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "checks/report/grid.h"
#include "src/cause.h"
#include "src/trace.h"

namespace gradaudit {

using Json = nlohmann::ordered_json;

enum class Verdict : std::uint8_t { Pass, Fail, Inconclusive };

// A labelled line of the text report.
struct Detail {
  std::string label;
  std::string text;
};

// How far into its step a fault arose, to order the findings of several ranks.
struct Place {
  enum class Part : std::uint8_t { Inputs, StartOfRanks, Start, Reduction, Records, End };

  Part part = Part::Records;
  std::int64_t record = 0;
  bool is_at_record = true;  // Or else just before it.
};

// A fault, or as a note, something that fails no audit.
struct Finding {
  std::optional<Cause> cause;
  std::optional<int> step;
  std::optional<Site> site;
  std::optional<Source> source;
  int rank = 0;
  Place place;
  std::string message;
  std::string fix;
  Json evidence = Json::object();
  std::string measure;          // The size of the difference in a few words, for the text report.
  std::vector<Detail> details;  // The evidence in words, for the text report.
};

// Why an audit could not have seen a bug.
struct Obstacle {
  std::string message;
  std::string fix;
};

struct Coverage {
  int steps = 0;
  std::size_t sites = 0;
  std::size_t tensors = 0;
  int replays = 0;
  int ranks = 1;
  std::vector<std::string> not_checked;
  std::vector<Site> one_sided;
  Compilation compilation;  // Of the run without probes, which compiles what the user's would.
};

struct Report {
  Verdict verdict = Verdict::Inconclusive;
  std::string title;  // "eager vs cuda_graph"
  std::string check;
  std::string backend;
  std::string device;
  std::string summary;
  bool bitwise = false;
  double sensitivity = 0;
  std::vector<Finding> findings;
  std::vector<Finding> notes;
  std::vector<Obstacle> obstacles;
  Coverage coverage;
  Grid grid;
};

std::string_view name_of(Verdict verdict);

// JSON has no NaN or infinity: they become the strings "nan", "inf" and "-inf".
Json number(double value);

// The first line of the text report after the verdict, and the labelled lines below it.
std::string headline(const Report& report);
std::vector<Detail> lines_of(const Report& report);

std::string to_json(const Report& report);
std::string to_text(const Report& report);

}  // namespace gradaudit
