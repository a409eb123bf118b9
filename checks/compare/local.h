// Judges a candidate's tensors by the measurements of runs that followed its anchors.
// docs/tolerances.md gives the method.
#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

#include "src/trace.h"

namespace gradaudit {

// So many dithered runs must have failed to explain a difference before it stands.
inline constexpr int kDitheredRuns = 4;

// Two are enough for one that is so many times its limit.
inline constexpr double kPlainExcess = 16;

// What is known of one record.
struct LocalJudgement {
  enum class Ruling : std::uint8_t {
    Agrees,
    Doubtful,  // Over its limits so far. Further runs may explain it, or leave it wrong.
    Open,      // These runs cannot tell, so noise runs must.
    Wrong,
  };

  Ruling ruling = Ruling::Open;
  Measurement measured;
  Deviation limits;
  double excess = 0;  // The largest of its four numbers over their limits.
};

class Local {
 public:
  enum class Yardstick : std::uint8_t {
    Eager,     // The reference. It comes first.
    Dithered,  // The reference, from anchors that have rounded otherwise.
    Own,       // The candidate's code, without the compiler or a graph.
  };

  // `candidate` is always the same, and outlives this. With `is_narrower`, it computes in a coarser
  // type than the reference on purpose.
  void add(const Trace& candidate, const std::vector<Measurement>& measurements,
           Yardstick yardstick, bool is_narrower);

  // For a record of the candidate; null if it has no measurement.
  [[nodiscard]] const LocalJudgement* of(const Record* record) const;

  // Those with that ruling, in the order of their measurements.
  [[nodiscard]] std::vector<const LocalJudgement*> ruled(LocalJudgement::Ruling ruling) const;

 private:
  struct Entry : LocalJudgement {
    double elements = 0;
    double floor = 0;         // The least limit of its error.
    double coarsest_eps = 0;  // Of all that its step computes in.
    std::vector<Deviation> dithered;
    std::optional<Deviation> own;
    bool is_own_opaque = false;
    bool is_narrow_update = false;  // Of 16-bit state, and measured with all of its rounding.
    // Whether the candidate's code makes another update before it rounds, once that code has run.
    std::optional<bool> has_other_update;

    void narrow_scale();
    void rule();
  };

  std::unordered_map<const Record*, Entry> entries_;
  std::vector<const Record*> order_;
};

// Whether `found` has at least that share of a number in which the fault is over its limit.
bool is_as_large(const Deviation& found, const LocalJudgement& fault, double share);

// Whether a factor explains the candidate's error.
bool is_scaled(const LocalJudgement& judgement);

}  // namespace gradaudit
