#include "checks/accumulation/batches.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "src/text.h"

namespace gradaudit {
namespace {

// What all of a step's records of one site add up to, however the batch is split.
struct Pooled {
  double squares = 0;
  double largest = 0;
  std::int64_t elements = 0;
  int records = 0;
};

std::map<Site, Pooled> pool(const Step& step) {
  std::map<Site, Pooled> sites;
  for (const Record& record : step.records) {
    if (!is_forward(record.site.kind) || record.shape.empty()) continue;
    Pooled& pooled = sites[record.site];
    pooled.squares += record.fingerprint.norm * record.fingerprint.norm;
    pooled.largest = std::max(pooled.largest, record.fingerprint.largest);
    pooled.elements += element_count(record.shape);
    ++pooled.records;
  }
  return sites;
}

// Whether the same elements came in more parts.
bool is_in_parts(const Pooled& whole, const Pooled& parts) {
  return whole.elements == parts.elements && whole.records < parts.records;
}

bool is_other_data(const Pooled& whole, const Pooled& parts, DType dtype) {
  const double slack = std::max(1e-5, 8 * info(dtype).eps);
  return whole.elements == parts.elements &&
         std::fabs(whole.squares - parts.squares) > slack * whole.squares;
}

// The first module that is given the same values in both runs, split or not, and returns others.
std::optional<std::string> mixing_module(const Step& whole, const Step& split, const Facts& facts) {
  const std::map<Site, Pooled> wholes = pool(whole);
  const std::map<Site, Pooled> parts = pool(split);
  const double slack = std::max(1e-3, 8 * coarsest_eps(whole));
  const auto gap = [&](const Site& site) -> double {
    const auto one = wholes.find(site);
    const auto other = parts.find(site);
    if (one == wholes.end() || other == parts.end() || !is_in_parts(one->second, other->second)) {
      return NAN;
    }
    return std::max(std::fabs(other->second.squares / one->second.squares - 1),
                    std::fabs(other->second.largest / one->second.largest - 1));
  };
  for (const Record& record : whole.records) {
    std::string name(base_name(record.site));
    if (record.site.kind != Kind::Value) continue;
    if (facts.batch_norms.contains(name) ||
        (gap({name, Kind::Input}) < slack / 8 && gap(record.site) > slack)) {
      return name;
    }
  }
  return facts.batch_norms.empty() ? std::nullopt : std::optional(*facts.batch_norms.begin());
}

// How often a module gave an output that requires a gradient, and how often that got one.
struct Passes {
  std::int64_t forward = 0;
  std::int64_t backward = 0;
};

Passes passes_of(const std::string& name, const Step& step) {
  Passes passes;
  for (const Record& record : step.records) {
    if (record.site.name != name) continue;
    passes.forward += record.site.kind == Kind::Value && record.requires_grad ? 1 : 0;
    passes.backward += record.site.kind == Kind::Grad ? 1 : 0;
  }
  return passes;
}

// Of the output nearest the loss. Checkpointing repeats forwards in both runs, hence the ratio.
std::optional<std::string> lost_backwards(const Step& whole, const Step& split) {
  const auto nearest = std::ranges::find_if(
      whole.records, [](const Record& record) { return record.site.kind == Kind::Grad; });
  if (nearest == whole.records.end()) return std::nullopt;
  const std::string& name = nearest->site.name;
  const Passes expected = passes_of(name, whole);
  const Passes got = passes_of(name, split);
  if (expected.forward == 0) return std::nullopt;
  const std::int64_t due = got.forward * expected.backward / expected.forward;
  if (got.backward == 0 || got.backward >= due) return std::nullopt;
  return concat("a backward reached only ", got.backward, " of ", due, " outputs of ", name);
}

}  // namespace

double coarsest_eps(const Step& step) {
  double eps = 0;
  for (const Record& record : step.records) {
    if (info(record.dtype).size >= 2) eps = std::max(eps, info(record.dtype).eps);
  }
  return eps;
}

bool is_split(const Step& whole, const Step& split) {
  const std::map<Site, Pooled> wholes = pool(whole);
  return std::ranges::any_of(pool(split), [&wholes](const auto& parts) {
    const auto same = wholes.find(parts.first);
    return same != wholes.end() && is_in_parts(same->second, parts.second);
  });
}

void explain_by_batches(const Parity& parity, Finding& finding) {
  if (!finding.step || finding.cause == Cause::StartState) return;
  const Step* whole = parity.reference->find_step(*finding.step);
  const Step* split = parity.probed.trace->find_step(*finding.step);
  if (whole == nullptr || split == nullptr) return;
  const std::map<Site, Pooled> parts = pool(*split);
  const auto first = std::ranges::find_if(whole->records, [&parts](const Record& record) {
    return !record.shape.empty() && parts.contains(record.site);
  });
  const auto rows = [&first](const Step& step) {
    std::int64_t total = 0;
    for (const Record& record : step.records)
      total += record.site == first->site && !record.shape.empty() ? record.shape[0] : 0;
    return total;
  };
  const auto ranks = std::ssize(parity.probed.trace->ranks);
  // A reference may take the batches of all ranks whole.
  if (first != whole->records.end() && rows(*split) < rows(*whole) &&
      rows(*split) * ranks != rows(*whole)) {
    finding.cause = Cause::MicroBatchLost;
    finding.message = concat("the micro-batches bring ", rows(*split), " rows to ",
                             first->site.name, ", and the whole batch ", rows(*whole));
    finding.fix = "run every micro-batch of the batch, a short last one too";
  } else if (first != whole->records.end() && first->site.kind == Kind::Input &&
             is_other_data(pool(*whole).at(first->site), parts.at(first->site), first->dtype)) {
    finding.cause = Cause::WrongForward;
    finding.message = "the two runs were fed different inputs: the micro-batches that reach " +
                      first->site.name + " do not make up the whole batch";
    finding.fix = "give both the same samples for each update";
    finding.evidence["different_inputs"] = true;
  } else if (auto lost = lost_backwards(*whole, *split)) {
    finding.cause = Cause::MicroBatchLost;
    finding.message = std::move(*lost);
    finding.fix = "call backward for every micro-batch, or on a sum of losses with none detached";
  } else if (const auto module = mixing_module(*whole, *split, parity.probed.trace->facts)) {
    finding.cause = Cause::BatchStatistics;
    finding.site = Site{*module, Kind::Value};
    finding.measure.clear();
    finding.details.clear();
    finding.evidence = Json::object();
    finding.message = concat(
        *module, " mixes the samples of a batch, so micro-batches do not add up to the whole");
    finding.fix = "use GroupNorm or LayerNorm, put the layer in eval mode, or allow this cause";
  }
}

}  // namespace gradaudit
