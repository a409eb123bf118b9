#include "checks/compare/comparison.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "checks/compare/steps.h"
#include "src/site_map.h"

namespace gradaudit {
namespace {

// What one step showed of one parameter.
struct ParameterEvidence {
  bool contributed_in_reference = false;
  bool contributed_in_candidate = false;
  bool final_grad_agrees = false;
  bool updated_alike = false;
};

class Comparer {
 public:
  Comparer(const Config& config, const Trace& reference, const Trace& candidate, const Noise& noise,
           Pairing pairing, const Local& local, const Comparison* probed)
      : config_(config),
        reference_(reference),
        candidate_(candidate),
        noise_(noise),
        pairing_(pairing),
        local_(local),
        probed_(probed) {}

  Comparison run() && {
    std::size_t records = candidate_.start.size();
    for (const Step& step : candidate_.steps) records += step.records.size();
    result_.outcomes.reserve(records);
    if (!reference_.steps.empty() && !candidate_.start.empty()) {
      add(reference_.start, candidate_.start, reference_.steps[0].index, true);
    }
    for (const Step& step : reference_.steps) {
      const Step* other = candidate_.find_step(step.index);
      if (other == nullptr) continue;
      add(step.records, other->records, step.index, false);
      ++result_.steps;
    }
    return std::move(result_);
  }

 private:
  [[nodiscard]] bool is_bare() const { return probed_ != nullptr; }

  // After an optimizer has used a gradient, loops are free to clear it or keep it.
  [[nodiscard]] bool is_leftover(const Site& site) const {
    return site.kind == Kind::SurvivingGrad && (reference_.facts.optimized.contains(site.name) ||
                                                candidate_.facts.optimized.contains(site.name));
  }

  // Inside compiled code no tensor requires a gradient, so only results can be held to that.
  [[nodiscard]] bool is_compiled_result(const Pair& pair) const {
    const Site& site = pair.either().site;
    return pairing_.compiles_same_loop && site.kind == Kind::Value &&
           (is_bare() || candidate_.facts.results.contains(std::string(base_name(site))));
  }

  const std::optional<Tolerance>& tolerance_of(const Site& site) {
    return tolerances_.get(site, [&] {
      const bool is_outcome = site.kind == Kind::State || public_kind(site.kind) == Kind::FinalGrad;
      return is_outcome || !pairing_.whole_batch ? select(config_, site) : std::nullopt;
    });
  }

  void add(const std::vector<Record>& reference, const std::vector<Record>& candidate, int step,
           bool before_step) {
    const Alignment alignment =
        align(reference, candidate, candidate_.facts.compilation.graphs > 0);
    std::vector<Outcome> outcomes;
    outcomes.reserve(alignment.pairs.size());
    for (const Pair& pair : alignment.pairs) {
      const std::optional<Tolerance>& tolerance = tolerance_of(pair.either().site);
      if (!tolerance) continue;
      Outcome& outcome = outcomes.emplace_back(Outcome{pair, {}, step, before_step});
      outcome.mismatch =
          pair.reference != nullptr ? Mismatch::OnlyInReference : Mismatch::OnlyInCandidate;
      if (pair.whole()) judge_pair(outcome, *tolerance);
    }
    if (!before_step) drop_overflows(outcomes, step);
    gather_evidence(outcomes);
    for (const Outcome& outcome : outcomes) {
      if (counts(outcome)) result_.outcomes.push_back(outcome);
    }
    if (is_bare()) return;
    for (const Record* record : alignment.surplus) {
      if (record->site.kind != Kind::InputGrad && tolerance_of(record->site))
        result_.one_sided.insert(record->site);
    }
  }

  void judge_pair(Outcome& outcome, const Tolerance& tolerance) const {
    const Record& expected = *outcome.reference;
    const Record& got = *outcome.candidate;
    static_cast<Judgement&>(outcome) =
        judge(expected, got, tolerance, noise_.of(&expected), pairing_.narrower_eps > 0);
    if (tolerance.mode == Tolerance::Mode::Auto && outcome.mismatch != Mismatch::DType) {
      outcome.local = local_.of(&got);
    }
    if (const LocalJudgement* local = outcome.local) {
      const bool is_wrong = local->ruling == LocalJudgement::Ruling::Wrong && !outcome.bitwise;
      outcome.is_local = is_wrong || local->ruling == LocalJudgement::Ruling::Agrees;
      if (outcome.is_local) {
        // An outcome's numbers are shares of the whole tensor, also where its change was measured.
        const double share = local->measured.share_of_whole(got.dtype);
        static_cast<Judgement&>(outcome) = {
            .mismatch = is_wrong ? Mismatch::Values : Mismatch::None,
            .bitwise = outcome.bitwise,
            .error = outcome.bitwise ? 0 : share * local->measured.candidate.error,
            .limit = share * local->limits.error};
      }
    }
    if (outcome.faulty() || !is_compiled_result(outcome)) return;
    if (expected.device != got.device) outcome.mismatch = Mismatch::Device;
    if (expected.requires_grad != got.requires_grad) outcome.mismatch = Mismatch::RequiresGrad;
  }

  // Rounding decides which elements overflow, and a GradScaler throws the whole gradient away.
  void drop_overflows(std::vector<Outcome>& outcomes, int index) {
    const auto is_overflow = [](const Outcome& outcome) {
      return outcome.faulty() && outcome.whole() && is_gradient(outcome.site().kind) &&
             outcome.reference->fingerprint.nonfinite() +
                     outcome.candidate->fingerprint.nonfinite() >
                 0;
    };
    if (std::ranges::none_of(outcomes, is_overflow)) return;
    const Step& expected = *reference_.find_step(index);
    if (overflows(expected) && makes_no_update(reference_, expected) &&
        makes_no_update(candidate_, *candidate_.find_step(index))) {
      std::erase_if(outcomes, is_overflow);
      result_.skipped_steps.insert(index);
    }
  }

  void gather_evidence(const std::vector<Outcome>& outcomes) {
    evidence_.clear();
    outputs_agree_.clear();
    const bool all_agree = std::ranges::none_of(outcomes, &Outcome::faulty);
    for (const Outcome& outcome : outcomes) {
      const Site& site = outcome.site();
      if (all_agree && site.kind != Kind::State)
        continue;  // State is evidence for later steps too.
      if (site.kind == Kind::Value && outcome.whole()) {
        outputs_agree_.try_emplace(base_name(site), true).first->second &= !outcome.faulty();
      } else if (site.kind == Kind::ParamGrad || site.kind == Kind::AccumulatedGrad) {
        evidence_[site.name].contributed_in_reference |= outcome.reference != nullptr;
        evidence_[site.name].contributed_in_candidate |= outcome.candidate != nullptr;
      } else if (is_parameter_gradient(site.kind) && !is_leftover(site)) {
        evidence_[site.name].final_grad_agrees = !outcome.faulty();
      } else if (site.kind == Kind::State && outcome.reference != nullptr) {
        const std::uint64_t hash = outcome.reference->fingerprint.hash;
        const bool moved = std::exchange(last_state_[site.name], hash) != hash;
        evidence_[site.name].updated_alike = moved && !outcome.faulty();
      }
    }
  }

  // Whether an outcome belongs in the comparison.
  bool counts(const Outcome& outcome) {
    const Site& site = outcome.site();
    if (is_leftover(site)) {
      if (is_bare()) return outcome.whole() && !probed_->unlike_leftovers.contains(site.name);
      if (outcome.faulty()) result_.unlike_leftovers.insert(site.name);
      return false;
    }
    // The outputs agree with an input that was replaced, whatever is wrong with it.
    const bool was_replaced = outcome.local != nullptr && outcome.local->measured.was_replaced;
    if (outcome.whole() && site.kind == Kind::Input && outcome.faulty() && !was_replaced) {
      // A model may build its mask in another form while it is captured.
      const auto outputs = outputs_agree_.find(base_name(site));
      if (outputs == outputs_agree_.end() || !outputs->second) return true;
      result_.harmless_inputs.insert(site);
      return false;
    }
    if (outcome.whole()) return true;
    if (site.kind == Kind::InputGrad) return false;
    if (is_bare() && site.kind != Kind::State && site.kind != Kind::SurvivingGrad) return false;
    if (is_bare() && probed_->one_sided.contains(site)) return false;
    if (absence_is_fault(outcome)) return true;
    if (!outcome.either().fingerprint.is_zero() && !is_backup(outcome))
      result_.one_sided.insert(site);
    return false;
  }

  // Whether it only holds some of the other run's start state, as a warm-up's backup does.
  [[nodiscard]] bool is_backup(const Outcome& outcome) const {
    const Trace& lacking = outcome.reference != nullptr ? candidate_ : reference_;
    return outcome.site().kind == Kind::State &&
           std::ranges::any_of(lacking.start, [&outcome](const Record& record) {
             return record.fingerprint.hash == outcome.either().fingerprint.hash;
           });
  }

  bool absence_is_fault(const Outcome& outcome) {
    const Site& site = outcome.site();
    const bool in_reference = outcome.reference != nullptr;
    const Trace& lacking = in_reference ? candidate_ : reference_;
    if (is_of_activation(site.kind)) return false;
    if (outcome.either().fingerprint.is_zero() || lacking.unreadable.contains(site)) return false;
    if (noise_.comes_and_goes(site)) return false;
    // There it is a tensor subclass, whose parts have names of their own.
    const auto part = lacking.facts.names.lower_bound(site.name + "[");
    if (part != lacking.facts.names.end() && part->starts_with(site.name + "[")) return false;
    if (site.kind == Kind::State) {
      // Optimizer state goes by its parameter, since it may appear late or never.
      return lacking.facts.names.contains(site.name.substr(0, site.name.rfind(':')));
    }
    if (!lacking.facts.names.contains(site.name)) return false;

    // Loops may reach the same gradient, or the same update, on paths that probes do not see.
    const ParameterEvidence& evidence = evidence_[site.name];
    if (evidence.final_grad_agrees || evidence.updated_alike) return false;
    if (site.kind == Kind::SurvivingGrad) return in_reference || !evidence.contributed_in_reference;
    if (lacking.facts.watched_late) return false;
    return site.kind == Kind::FinalGrad ||
           !(evidence.contributed_in_reference && evidence.contributed_in_candidate);
  }

  const Config& config_;
  const Trace& reference_;
  const Trace& candidate_;
  const Noise& noise_;
  const Pairing pairing_;
  const Local& local_;
  const Comparison* probed_;
  Comparison result_;
  SiteMap<std::optional<Tolerance>> tolerances_;
  std::unordered_map<std::string_view, ParameterEvidence> evidence_;  // Of the current step.
  std::unordered_map<std::string_view, bool> outputs_agree_;          // Likewise, by module.
  std::unordered_map<std::string_view, std::uint64_t> last_state_;    // The reference's hashes.
};

}  // namespace

const Outcome* Comparison::first_fault() const {
  const auto found = std::ranges::find_if(outcomes, &Outcome::faulty);
  return found == outcomes.end() ? nullptr : &*found;
}

bool Comparison::bitwise() const {
  return std::ranges::all_of(outcomes, &Outcome::bitwise);
}

Comparison compare(const Config& config, const Trace& reference, const Trace& candidate,
                   const Noise& noise, Pairing pairing, const Local& local) {
  return Comparer(config, reference, candidate, noise, pairing, local, nullptr).run();
}

Comparison compare_bare(const Config& config, const Trace& reference, const Trace& bare,
                        const Comparison& probed, const Noise& noise, Pairing pairing,
                        const Local& local) {
  return Comparer(config, reference, bare, noise, pairing, local, &probed).run();
}

}  // namespace gradaudit
