#include "checks/audit.h"

#include <ATen/Context.h>
#include <torch/version.h>

#include "library/cuda_graph.h"
#include "library/execution.h"
#include "src/config/reader.h"
#include "src/cuda/device_log.h"
#include "src/text.h"

namespace gradaudit {
namespace {

at::Device choose_device(const Located& setting) {
  const int gpus = can_capture() && at::hasCUDA() ? static_cast<int>(at::getNumGPUs()) : 0;
  if (setting.text == "cpu" || (setting.text == "auto" && gpus == 0)) return at::kCPU;
  for (int index = 0; index < gpus; ++index) {
    const bool is_default = index == 0 && (setting.text == "auto" || setting.text == "cuda");
    if (is_default || setting.text == concat("cuda:", index)) {
      at::globalContext().lazyInitDevice(at::kCUDA);
      return {at::kCUDA, static_cast<at::DeviceIndex>(index)};
    }
  }
  throw ConfigError(concat(setting.where, ": cannot audit on ", in_quotes(setting.text),
                           "; this build sees the cpu and ", counted(gpus, "CUDA device")));
}

std::string choose_backend(const Config& config, at::Device device) {
  const std::string& backend = config.backend.text;
  if (device.is_cuda() && (backend == "auto" || backend == "cuda_graph")) return "cuda_graph";
  if (backend == "eager" || (backend == "auto" && !config.has(Check::Parity))) {
    return "eager";
  }
  throw ConfigError(concat(config.backend.where.empty() ? "backend" : config.backend.where,
                           ": in C++, the backends are cuda_graph, which needs a CUDA device, and "
                           "eager, which compares two loops"));
}

Report audit_loops(const Loop& train, const std::filesystem::path& path, const Loop& reference) {
  Config config;
  if (!path.empty()) read_config_file(path, config);
  config.compile.reset();  // A config may serve Python too.
  if (!train) throw ConfigError("there is no loop to audit");
  if (config.ranks || config.reference_ranks)
    throw ConfigError("ranks and reference_ranks need Python; in C++, an audit has one process");
  if (config.grad_attribute.text != "grad") {
    throw ConfigError(config.grad_attribute.where + ": in C++, gradients are in grad()");
  }
  const at::Device device = choose_device(config.device);
  const Facts known{.backend = choose_backend(config, device), .device = device.str()};
  const auto run = [&](const RunPlan& plan) -> std::optional<Trace> {
    // These need Python's dispatch modes and patches.
    if (plan.tape_from || plan.capturing_steps || plan.without_dropout || plan.probe_losses ||
        plan.loss_factor != 1 || plan.inquiry)
      return std::nullopt;
    Trace trace =
        execute(plan.role == Role::Reference && reference ? reference : train, config, plan, known);
    if (device.is_cuda()) cuda::free_retired();
    return trace;
  };
  Report report = audit(config, run, {.has_other_reference = reference != nullptr});
  report.subject.torch = TORCH_VERSION;
  return report;
}

}  // namespace

Result audit(const Loop& train, const std::filesystem::path& config, const Loop& reference) {
  try {
    const Report report = audit_loops(train, config, reference);
    const int failure = report.verdict == Verdict::Fail ? 1 : 3;
    return {std::string(name_of(report.verdict)), report.verdict == Verdict::Pass ? 0 : failure,
            to_text(report), to_json(report)};
  } catch (const ConfigError& error) {
    throw std::invalid_argument(error.what());
  }
}

}  // namespace gradaudit
