// A fault, or as a note, something that fails no audit.
#pragma once

#include <compare>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "src/cause.h"
#include "src/site.h"
#include "src/source.h"

namespace gradaudit {

using Json = nlohmann::ordered_json;

// JSON has no NaN or infinity: they become the strings "nan", "inf" and "-inf".
Json number(double value);

// A labelled line of the text report.
struct Detail {
  std::string label;
  std::string text;
};

// How far into its step a fault arose. Ranks run the same program, so it orders theirs too.
struct Place {
  // Each is a better account of a step than those after it.
  enum class Part : std::uint8_t {
    Inputs,
    StartOfRanks,
    Start,
    Reduction,
    WholeBatch,  // An accumulation fault, which explains what differs from a whole batch.
    Records,
    Sums,  // An accumulation fault that a difference from eager may have a sharper cause for.
    End,
  };

  Part part = Part::Records;
  std::int64_t record = 0;
  bool is_at_record = true;  // Or else just before it.

  auto operator<=>(const Place&) const = default;
};

// A step, and the place in it.
using When = std::pair<int, Place>;

struct Finding {
  std::optional<Cause> cause;
  std::optional<int> step;
  std::optional<Site> site;
  std::optional<Source> source;
  int rank = 0;
  Place place;
  std::string summary;  // Of the report, if this comes first.
  std::string message;
  std::string fix;
  // It is only written. Whatever code branches on has a member below, and joins it in the JSON.
  Json evidence = Json::object();
  std::string measure;          // The size of the difference in a few words, for the text report.
  std::vector<Detail> details;  // The evidence in words, for the text report.

  std::optional<double> relative_error;
  std::optional<bool> reference_repeats;  // Whether each gave the same bits in a rerun.
  std::optional<bool> candidate_repeats;
  bool is_certain = false;    // Its evidence holds whatever else differs between the runs.
  bool stands_alone = false;  // No earlier fault could have brought it about.

  // One outside any step comes last.
  [[nodiscard]] When when() const;
};

// Whether it says when the runs part, and not why.
inline bool is_only_a_phase(const Finding& finding) {
  return finding.cause == Cause::WrongForward || finding.cause == Cause::WrongBackward ||
         finding.cause == Cause::WrongUpdate;
}

}  // namespace gradaudit
