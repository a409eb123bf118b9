#include "checks/shards/share.h"

#include <cmath>
#include <deque>

#include "checks/compare/pooling.h"
#include "checks/compare/steps.h"

namespace gradaudit {
namespace {

// State as the rank has it goes under this kind, which no step's end has otherwise.
constexpr Kind kOwnState = Kind::Value;

bool is_outcome(const Site& site, const Facts& facts) {
  if (site.kind == Kind::SurvivingGrad) return !facts.optimized.contains(site.name);
  return site.kind == Kind::State || site.kind == Kind::FinalGrad;
}

std::vector<Record> pieces_in(const std::vector<Record>& records, const Facts& facts) {
  std::map<Site, std::deque<const Record*>> placed;
  for (const Record& record : records) {
    if (record.placement) placed[record.site].push_back(&record);
  }
  std::vector<Record> pieces;
  for (const Record& record : records) {
    if (record.placement || !is_outcome(record.site, facts)) continue;
    std::deque<const Record*>& twins = placed[record.site];
    const Record& piece = twins.empty() ? record : *twins.front();
    if (!twins.empty()) twins.pop_front();
    pieces.push_back({static_cast<const Label&>(piece), piece.fingerprint});
  }
  return pieces;
}

void add_data(const Step& step, std::vector<Record>& records) {
  const std::map<Site, Pooled> pooled = pool(step);
  std::map<Site, std::size_t> fed;
  for (const Record& record : step.records) {
    const auto all = pooled.find(record.site);
    if (all == pooled.end() || record.site.kind != Kind::Input) continue;
    if (is_fed(&record, step) && fed.try_emplace(record.site, records.size()).second) {
      Record& data = records.emplace_back();
      data.site = record.site;
      data.dtype = record.dtype;
      data.shape = {all->second.elements};
      data.order = static_cast<int>(all->second.rows);
      data.fingerprint.norm = std::sqrt(all->second.squares);
    }
    if (const auto known = fed.find(record.site); known != fed.end()) {
      std::uint64_t& hash = records[known->second].fingerprint.hash;
      hash = mix64(hash + record.fingerprint.hash);
    }
  }
}

void add_work(const Step& step, std::vector<Record>& records) {
  Record& work = records.emplace_back();
  const double eps = coarsest_eps(step);
  for (const Record& record : step.records) {
    if (info(record.dtype).eps == eps) work.dtype = record.dtype;
    if (is_of_activation(record.site.kind) || record.site.kind == Kind::ParamGrad)
      work.fingerprint.hash += mix64(record.fingerprint.hash + 1);
  }
}

}  // namespace

Trace share_of(const Trace& trace) {
  Trace share{.facts = trace.facts,
              .start = pieces_in(trace.start, trace.facts),
              .unreadable = trace.unreadable,
              .lost = trace.lost,
              .is_cut_off = trace.is_cut_off};
  share.facts.samples.clear();
  for (const Record& record : trace.start) {
    if (record.placement) continue;
    Record& own = share.start.emplace_back();
    static_cast<Label&>(own) = record;
    own.site.kind = kOwnState;
    own.fingerprint.hash = record.fingerprint.hash;
  }
  for (const Step& step : trace.steps) {
    Step& small =
        share.steps.emplace_back(step.index, pieces_in(step.records, trace.facts), step.update);
    add_data(step, small.records);
    add_work(step, small.records);
  }
  return share;
}

bool is_piece(const Record& record) {
  return !is_forward(record.site.kind);
}

}  // namespace gradaudit
