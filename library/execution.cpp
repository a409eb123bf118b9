#include "library/execution.h"

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <map>
#include <unordered_set>

#include "hooks/generators.h"
#include "hooks/leaf_hook.h"
#include "hooks/ops.h"
#include "library/cuda_graph.h"
#include "library/draws.h"
#include "library/noise.h"
#include "src/recorders/tracer.h"
#include "src/text.h"

namespace gradaudit {
namespace {

// No std::exception, so that a loop's own handlers let it through.
struct StopLoop {};

}  // namespace

struct Run::State {
  const Config& config;
  const RunPlan& plan;
  Facts facts;
  std::shared_ptr<Tracer> tracer = std::make_shared<Tracer>(config, plan);
  Enrolment enrolment{tracer, kAuditRecorder};
  std::vector<std::function<NamedTensors()>> lists;
  std::map<Site, std::pair<const void*, std::unique_ptr<LeafHook>>> hooks;  // With their tensors.
  int begun = 0;
  std::optional<int> step;

  [[nodiscard]] bool is_probing() const { return plan.role != Role::Bare; }
  [[nodiscard]] bool is_compared() const { return step && *step >= config.first_step; }

  // A tied weight goes by its first name.
  [[nodiscard]] NamedTensors watched() const {
    NamedTensors all;
    std::unordered_set<const void*> tensors;
    std::unordered_set<std::string> names;
    for (const auto& list : lists) {
      for (auto& [name, tensor] : list()) {
        if (!tensor.defined() || !tensors.insert(tensor.unsafeGetTensorImpl()).second) continue;
        if (!names.insert(name).second) {
          throw ConfigError("two watched tensors are named " + in_quotes(name) + "; give prefixes");
        }
        all.emplace_back(std::move(name), std::move(tensor));
      }
    }
    return all;
  }

  void hook(const at::Tensor& leaf, const Site& site) {
    if (!is_probing() || !leaf.requires_grad() || !leaf.is_leaf()) return;
    auto& [hooked, hook] = hooks[site];
    if (std::exchange(hooked, leaf.unsafeGetTensorImpl()) != leaf.unsafeGetTensorImpl()) {
      hook = std::make_unique<LeafHook>(leaf, site, kAuditRecorder);
    }
  }

  void refresh() {
    for (const auto& [name, tensor] : watched()) {
      facts.names.insert(name);
      hook(tensor, {name, Kind::ParamGrad});
      hook(tensor, {name, Kind::AccumulatedGrad});
    }
  }

  void observe_all(Kind kind) const {
    std::vector<Sighting> all;
    for (const auto& [name, tensor] : watched()) {
      if (kind != Kind::State && !(tensor.is_leaf() && tensor.grad().defined())) continue;
      all.emplace_back(kind == Kind::State ? tensor : tensor.grad(), Site{name, kind});
    }
    observe_together(all, kAuditRecorder);
  }

  void wait_for_device() const {
    if (!at::Device(facts.device).is_cuda()) return;
    const auto& gpus = at::detail::getCUDAHooks();
    for (c10::DeviceIndex index = 0; index < gpus.deviceCount(); ++index) {
      if (gpus.hasPrimaryContext(index))
        c10::impl::getDeviceGuardImpl(c10::kCUDA)->synchronizeDevice(index);
    }
  }
};

at::Device Run::device() const {
  return {state_->facts.device};
}

bool Run::is_reference() const {
  state_->facts.asked_role = true;
  return state_->plan.role == Role::Reference;
}

void Run::watch_tensors(std::function<NamedTensors()> list) {
  state_->facts.watched = true;
  state_->facts.watched_late |= !state_->facts.replays.empty();
  state_->lists.push_back(std::move(list));
  state_->refresh();
}

at::Tensor Run::probe(const at::Tensor& tensor, const std::string& name) {
  if (!tensor.defined()) throw ConfigError("cannot probe " + in_quotes(name) + ": it is undefined");
  state_->facts.watched = true;
  state_->facts.names.insert(name);
  if (state_->is_probing()) {
    observe(tensor, {name, Kind::Value}, kAuditRecorder);
    observe_grad(tensor, {name, Kind::Grad}, kAuditRecorder);
    state_->hook(tensor, {name, Kind::Grad});
  }
  return tensor;
}

std::function<void()> Run::capture(std::function<void()> function) {
  if (state_->plan.role == Role::Reference || state_->facts.backend != "cuda_graph")
    return function;
  state_->facts.captures = true;
  auto& functions = state_->facts.functions;
  Calls& calls = functions[concat("captured function ", functions.size() + 1)];
  const auto on_replay = [state = state_, &calls, graph = std::optional<std::size_t>()]() mutable {
    std::vector<int>& replays = state->facts.replays;
    if (!graph) {
      graph = replays.size();
      replays.push_back(0);
    }
    replays[*graph] += state->is_compared() ? 1 : 0;
    ++(state->is_compared() ? calls.replays : calls.other_replays);
  };
  return [state = state_, &calls,
          call = graphed(std::move(function), state_->config.warmup, device().index(), on_replay)] {
    calls.compared += state->is_compared() ? 1 : 0;
    call();
  };
}

void Run::step(const std::function<void()>& iteration) {
  State& state = *state_;
  if (state.step) throw ConfigError("steps cannot be nested");
  const int index = state.begun++;
  state.step = index;
  if (index == 0) at::manual_seed(state.config.seed);
  state.refresh();
  state.wait_for_device();
  state.tracer->begin_step(state.is_compared() ? state.step : std::nullopt);
  if (index == state.config.first_step) {
    state.observe_all(Kind::State);
    state.tracer->end_start();
  }
  {
    const Jittering jittering(state.plan.jitter, index);
    std::optional<DrawSearch> search;
    if (state.plan.note_layers && state.is_compared())
      search.emplace(device().is_cuda() ? device().index() : kHost);
    iteration();
    state.facts.draws |= search && search->found();
  }
  state.tracer->catch_up();
  state.wait_for_device();
  if (state.is_compared()) {
    state.observe_all(Kind::SurvivingGrad);
    state.observe_all(Kind::State);
    state.tracer->end_step();
  }
  state.step.reset();
  // NOLINTNEXTLINE(bugprone-std-exception-baseclass)
  if (index == state.plan.last_step || index + 1 == state.config.end_step) throw StopLoop();
}

Trace execute(const Loop& loop, const Config& config, const RunPlan& plan, const Facts& known) {
  at::Context& context = at::globalContext();
  const auto restore =
      c10::make_scope_exit([&context, on = context.deterministicAlgorithms(),
                            warn = context.deterministicAlgorithmsWarnOnly(),
                            fill = context.deterministicFillUninitializedMemory()] {
        context.setDeterministicAlgorithms(on, warn);
        context.setDeterministicFillUninitializedMemory(fill);
      });
  const bool is_changed =
      config.deterministic != Config::Determinism::Off && !context.deterministicAlgorithms();
  if (config.deterministic != Config::Determinism::Off) {
    context.setDeterministicAlgorithms(true, config.deterministic == Config::Determinism::Auto);
    context.setDeterministicFillUninitializedMemory(false);
  }
  const c10::DeviceGuard on_device{at::Device(known.device)};
  const SavedGenerators generators(at::hasCUDA());
  at::manual_seed(config.seed);

  Run::State state{config, plan, known};
  if (is_changed) state.facts.changed = {"deterministic algorithms are on"};
  try {
    Run run(state);
    loop(run);
  } catch (const StopLoop&) {
    state.facts.stopped = true;
  } catch (const c10::Error& error) {
    if (!state.facts.captures) throw;
    const std::string message = error.what_without_backtrace();
    state.facts.failure = {.step = state.step,
                           .message = "the loop threw: " + message.substr(0, message.find('\n'))};
  }
  return state.tracer->finish(state.facts);
}

}  // namespace gradaudit
