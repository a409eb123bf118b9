#include "checks/explain/op_diff.h"

#include <algorithm>
#include <span>

#include "checks/explain/diagnosis.h"

namespace gradaudit {
namespace {

constexpr std::ptrdiff_t kOpsSearched = 400;  // On each side of the line's first op.
constexpr std::ptrdiff_t kRowsShown = 5;      // On each side of the row of interest.

using Ops = std::vector<const Op*>;

struct Row {
  const Op* eager = nullptr;
  const Op* candidate = nullptr;

  [[nodiscard]] bool is_from(const Source& line) const {
    return (eager != nullptr ? eager : candidate)->source == line;
  }

  [[nodiscard]] bool differs() const {
    return eager == nullptr || candidate == nullptr ||
           !std::ranges::equal(eager->settings, candidate->settings, {}, &Setting::text,
                               &Setting::text);
  }
};

Ops ops_of(const Tape& tape, int step) {
  Ops ops;
  const Timeline timeline(tape);
  for (const Moment& moment : timeline.moments()) {
    const Op& op = *moment.op;
    if (moment.in(step) && !op.probe && !op.outputs.empty() && !op.is_view) ops.push_back(&op);
  }
  return ops;
}

std::span<const Op* const> around(const Ops& ops, std::ptrdiff_t middle) {
  return {ops.begin() + std::clamp<std::ptrdiff_t>(middle - kOpsSearched, 0, std::ssize(ops)),
          ops.begin() + std::min(middle + kOpsSearched, std::ssize(ops))};
}

// By their longest common subsequence of calls.
std::vector<Row> pair_up(std::span<const Op* const> eager, std::span<const Op* const> candidate) {
  std::vector common(eager.size() + 1, std::vector<int>(candidate.size() + 1));
  for (std::size_t i = eager.size(); i-- > 0;) {
    for (std::size_t j = candidate.size(); j-- > 0;) {
      common[i][j] = same_call(*eager[i], *candidate[j])
                         ? common[i + 1][j + 1] + 1
                         : std::max(common[i + 1][j], common[i][j + 1]);
    }
  }
  std::vector<Row> rows;
  for (std::size_t i = 0, j = 0; i < eager.size() || j < candidate.size();) {
    const bool both = i < eager.size() && j < candidate.size();
    if (both && same_call(*eager[i], *candidate[j])) {
      rows.push_back({eager[i++], candidate[j++]});
    } else if (both ? common[i + 1][j] >= common[i][j + 1] : i < eager.size()) {
      rows.push_back({eager[i++], nullptr});
    } else {
      rows.push_back({nullptr, candidate[j++]});
    }
  }
  return rows;
}

}  // namespace

Json diff_ops(const Tape& eager, const Tape& candidate, int step, const Source& line) {
  const Ops left = ops_of(eager, step);
  const Ops right = ops_of(candidate, step);
  const auto first_in = [&line](const Ops& ops) {
    return std::ranges::find(ops, line, &Op::source) - ops.begin();
  };
  const std::ptrdiff_t in_left = first_in(left);
  const std::ptrdiff_t in_right = first_in(right);
  const std::vector<Row> rows =
      pair_up(around(left, in_left < std::ssize(left) ? in_left : in_right),
              around(right, in_right < std::ssize(right) ? in_right : in_left));

  auto middle = std::ranges::find_if(
      rows, [&](const Row& row) { return row.is_from(line) && row.differs(); });
  if (middle == rows.end()) {
    middle = std::ranges::find_if(rows, [&](const Row& row) { return row.is_from(line); });
  }
  Json shown = Json::array();
  if (middle == rows.end()) return shown;
  const auto side = [](const Op* op) { return op != nullptr ? op_json(*op) : Json(); };
  const auto end = middle + std::min(kRowsShown + 1, rows.end() - middle);
  for (auto row = middle - std::min(kRowsShown, middle - rows.begin()); row != end; ++row) {
    shown.push_back({{"eager", side(row->eager)}, {"candidate", side(row->candidate)}});
  }
  return shown;
}

}  // namespace gradaudit
