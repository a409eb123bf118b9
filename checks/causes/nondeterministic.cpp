// The candidate's results depend on timing, and the reference's do not.
#include "checks/causes/causes.h"
#include "src/text.h"

namespace gradaudit::causes {
namespace {

constexpr const char* kWait =
    "make the reading stream wait for the writing one, as with current.wait_stream(side)";

// A write of the right values on another stream, of which the reader saw nothing.
std::optional<Spot> racing_writer(const Scene& read) {
  const Spot& reader = read.candidate;
  const auto writer = reader.writer();
  if (!writer || writer->moment().stream == reader.moment().stream) return {};
  if (!same_window(*writer->use, *reader.use) || !agree(*writer, read.reference)) return {};
  return writer;
}

}  // namespace

MaybeDiagnosis stream_race(const Scene& read) {
  const auto writer = racing_writer(read);
  if (!writer) return {};
  Diagnosis diagnosis{
      .cause = Cause::Nondeterministic,
      .certain = true,
      .source = writer->op().source,
      .message = concat(writer->op().name, " writes the right ", describe(*writer->use),
                        " on one stream, but another stream reads other values there: a race"),
      .fix = kWait,
      .evidence = {{"writer", op_json(writer->op())}, {"reader", op_json(read.candidate.op())}}};
  add_line(diagnosis, "it is read", read.candidate.op().source);
  return diagnosis;
}

Diagnosis unrepeatable(bool on_gpu) {
  return {
      .cause = Cause::Nondeterministic,
      .message = "the candidate gives other values here each time it runs; the reference does not",
      .fix = on_gpu ? concat("look for a race: ", kWait,
                             ", and rewrite no pinned buffer before its copy")
                    : "look for memory that is read before it is written, and for a thread or a "
                      "generator that only the candidate has"};
}

}  // namespace gradaudit::causes
