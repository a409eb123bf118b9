#include "checks/explain/trail_end.h"

#include <algorithm>

#include "src/text.h"

namespace gradaudit {
namespace {

std::string writer_name(const Spot& spot) {
  const std::optional<Spot> writer = spot.writer();
  return writer ? writer->op().name : "";
}

// The tensor's writer, if it works on what both runs have made by the same op.
std::optional<Spot> extra_writer(const Spot& own, const Spot& other) {
  const std::optional<Spot> last = own.writer();
  const std::optional<Spot> shared = other.writer();
  const std::string name = shared ? shared->op().name : "";
  if (!last || last->op().name == name) return std::nullopt;
  // A copy into a static buffer is no extra work, but one over an updated tensor is.
  if (copied_from(*last) && (!shared || shared->use->argument.empty())) return std::nullopt;
  if (!last->use->argument.empty()) return writer_name(*last) == name ? last : std::nullopt;
  const auto is_shared = [&](const Use& input) { return writer_name(last->with(input)) == name; };
  return shared && std::ranges::any_of(last->op().inputs, is_shared) ? last : std::nullopt;
}

Diagnosis at_writer(const Scene& read, const Op& op, std::string text) {
  Diagnosis found = trail_end(read);
  if (!op.source) return found;
  found.source = op.source;
  found.details = {{"starts", std::move(text)}};
  return found;
}

MaybeDiagnosis at_extra_writer(const Scene& read) {
  const std::optional<Spot> own = extra_writer(read.candidate, read.reference);
  const std::optional<Spot> extra = own ? own : extra_writer(read.reference, read.candidate);
  if (!extra) return {};
  return at_writer(read, extra->op(),
                   concat("only the ", own ? "candidate" : "reference",
                          " changes a tensor here, with ", extra->op().name));
}

Diagnosis at_other_writers(const Scene& read) {
  const std::optional<Spot> own = read.candidate.writer();
  const std::string eager = writer_name(read.reference);
  if (!own || eager.empty() || own->op().name == eager) return trail_end(read);
  return at_writer(
      read, own->op(),
      concat("the candidate runs ", own->op().name, " here, and the reference ", eager));
}

}  // namespace

Diagnosis trail_end(const Scene& scene) {
  const Op& op = scene.candidate.op();
  if (op.probe) return {};
  return {.source = op.source,
          .evidence = {{"eager_op", op_json(scene.reference.op())}, {"candidate_op", op_json(op)}},
          .details = {{"starts", concat("the difference leads back to ", op.name)}},
          .ends_in_graph = scene.candidate.in_graph()};
}

Diagnosis trail_end_at_writers(const Scene& arrival, const Scene& read) {
  const MaybeDiagnosis extra = at_extra_writer(arrival);
  return extra ? *extra : at_other_writers(read);
}

}  // namespace gradaudit
