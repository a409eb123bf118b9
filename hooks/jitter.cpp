#include "hooks/jitter.h"

#include <ATen/Context.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <string>

#include "hooks/shake.h"
#include "hooks/tensors.h"
#include "src/scalar.h"

namespace gradaudit {
namespace {

bool is_matmul(std::string_view name) {
  return name == "mm" || name == "addmm" || name == "bmm" || name == "baddbmm" || name == "mv" ||
         name == "addmv" || name == "matmul" || name == "linear";
}

// The spacing of the type that a float32 op really multiplies in; 0 if that is float32.
double reduced_eps(std::string_view name, const at::Tensor& output) {
  const auto has = [name](std::string_view part) {
    return name.find(part) != std::string_view::npos;
  };
  at::Float32Op op = at::Float32Op::MATMUL;
  if (has("conv")) {
    op = at::Float32Op::CONV;
  } else if (has("rnn")) {
    op = at::Float32Op::RNN;
  } else if (!is_matmul(name)) {
    return 0;
  }
  const auto backend = output.is_cuda() ? at::Float32Backend::CUDA : at::Float32Backend::MKLDNN;
  const at::Float32Precision precision = at::globalContext().float32Precision(backend, op);
  if (precision == at::Float32Precision::TF32) return info(DType::Float16).eps;
  return precision == at::Float32Precision::BF16 ? info(DType::BFloat16).eps : 0;
}

// About how many terms each element of the output sums.
double terms(std::string_view name, const std::vector<at::Tensor>& inputs,
             const at::Tensor& output) {
  if (inputs.empty() || name.starts_with("_foreach_") || name.starts_with("_fused_")) return 1;
  if (is_matmul(name) && inputs.size() >= 2 && inputs[inputs.size() - 2].dim() > 0) {
    return static_cast<double>(inputs[inputs.size() - 2].size(-1));
  }
  const auto first = static_cast<double>(inputs[0].numel());
  if (name == "convolution_backward" && inputs[0].dim() > 1) {
    const bool of_input = inputs.size() > 1 && output.sizes() == inputs[1].sizes();
    return of_input ? 1 : first / static_cast<double>(inputs[0].size(1));
  }
  return first / static_cast<double>(output.numel());
}

// The largest relative change.
double amplitude(std::string_view name, const std::vector<at::Tensor>& inputs,
                 const at::Tensor& output) {
  const DType dtype = view_of(output).dtype;
  if (info(dtype).size == 2) return info(dtype).eps;  // Half types sum in float32.
  const double ulps = std::max(4.0, std::sqrt(terms(name, inputs, output)) / 4);
  return std::max(ulps * info(dtype).eps, rounding_eps(name, output));
}

bool can_be_shaken(const at::Tensor& tensor) {
  return !why_unreadable(tensor) && !is_lazy(tensor) && tensor.numel() > 0 &&
         tensor.is_floating_point() && tensor.element_size() >= 2;
}

// Reads an op's inputs once for all its results on one device, and only if one needs that.
class InputSurveys {
 public:
  InputSurveys(const std::vector<at::Tensor>& inputs, const std::vector<at::Tensor>& results)
      : inputs_(inputs),
        results_(std::ssize(results)),
        has_half_(std::ranges::any_of(results, [](const at::Tensor& result) {
          return c10::toRealValueType(result.scalar_type()) == at::kHalf;
        })) {}

  // Each result is asked for once.
  Surveys with(const at::Tensor& result) {
    if (!memory_.defined() || memory_.device() != result.device()) read_on(result.device());
    ++surveys_.of_result;
    if (result.scalar_type() == at::kHalf) survey(result, nullptr, surveys_.of_result);
    return surveys_;
  }

 private:
  void read_on(at::Device device) {
    memory_ = at::zeros({1 + std::ssize(inputs_) + results_}, at::dtype(at::kFloat).device(device));
    auto* numbers = memory_.mutable_data_ptr<float>();
    surveys_ = {numbers, numbers + 1, 0, numbers + inputs_.size()};
    for (const at::Tensor& input : inputs_) {
      if (!can_be_shaken(input) || input.device() != device) continue;
      float* largest = surveys_.of_inputs + surveys_.inputs++;
      survey(input, surveys_.has_fraction, has_half_ ? largest : nullptr);
    }
  }

  const std::vector<at::Tensor>& inputs_;
  const std::int64_t results_;
  const bool has_half_;
  at::Tensor memory_;
  Surveys surveys_;
};

// A backward has no attention masks, and a scaled gradient may be as large as one.
double mask_limit_of(const at::Tensor& tensor) {
  if (torch::autograd::get_current_graph_task_id() != -1 && !at::GradMode::is_enabled())
    return -std::numeric_limits<double>::infinity();
  return tensor.scalar_type() == at::kHalf ? format::kHalfMaskLimit : format::kUsualMaskLimit;
}

}  // namespace

// Jitter there would model nothing, and would break backward formulas that look for equal values.
bool is_exact(std::string_view name) {
  // clang-format off
  static const std::set<std::string_view> exact = {
      "abs", "amax", "amin", "aminmax", "bernoulli", "cat", "ceil", "clamp", "clamp_max",
      "clamp_min", "clone", "constant_pad_nd", "copy", "cummax", "cummin", "embedding", "fill",
      "flip", "floor", "full", "gather", "hardtanh", "index", "index_select", "kthvalue",
      "lift_fresh", "masked_fill", "masked_select", "max", "max_pool2d_with_indices",
      "max_pool3d_with_indices", "maximum", "median", "min", "minimum", "neg", "normal", "rand",
      "randn", "relu", "repeat", "resize", "roll", "round", "scalar_tensor", "scatter",
      "select_backward", "set", "slice_backward", "sort", "stack", "threshold_backward", "topk",
      "tril", "triu", "uniform", "where", "zero", "_cudnn_rnn_flatten_weight", "_unique2"};
  // clang-format on
  if (name.starts_with("_foreach_")) name.remove_prefix(std::string_view("_foreach_").size());
  if (name.ends_with('_')) name.remove_suffix(1);
  return exact.contains(name) || name.starts_with("empty") || name.starts_with("new_") ||
         name.ends_with("_like");
}

double rounding_eps(std::string_view name, const at::Tensor& output) {
  const DType dtype = view_of(output).dtype;
  return std::max(info(dtype).eps, dtype == DType::Float32 ? reduced_eps(name, output) : 0);
}

void jitter(std::string_view name, const std::vector<at::Tensor>& inputs,
            const std::vector<at::Tensor>& outputs, std::uint64_t seed, bool mirrored,
            double least_eps) {
  // A copy that narrows its type rounds, and a compiler may leave that out.
  const bool copies = name == "_to_copy" || name == "copy_";
  if (is_exact(name) && !copies) return;
  InputSurveys surveys(inputs, outputs);
  for (const at::Tensor& output : outputs) {
    ++seed;
    if (why_unreadable(output) || is_lazy(output)) continue;
    const at::Tensor real = output.is_complex() ? at::view_as_real(output) : output;
    if (!can_be_shaken(real) || at::has_internal_overlap(real) == at::MemOverlap::Yes) continue;
    if (copies && (inputs.empty() || inputs.back().element_size() <= output.element_size()))
      continue;
    const double size = std::max(amplitude(name, inputs, real), least_eps);
    shake(real, {.size = mirrored ? -size : size,
                 .seed = seed,
                 .mask_limit = mask_limit_of(real),
                 .is_half = real.scalar_type() == at::kHalf,
                 .surveys = size < info(DType::Float16).eps ? Surveys() : surveys.with(real)});
  }
}

}  // namespace gradaudit
