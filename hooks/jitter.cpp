#include "hooks/jitter.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <string>

#include "hooks/tensors.h"

namespace gradaudit {
namespace {

// Ops that only move, select or draw numbers. Jitter there would model nothing, and would break
// backward formulas that look for equal values.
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
  return std::max(ulps * info(dtype).eps, dtype == DType::Float32 ? reduced_eps(name, output) : 0);
}

void shake(const at::Tensor& tensor, double size, std::uint64_t seed) {
  const at::Tensor wide = tensor.element_size() < 4 ? tensor.to(at::kFloat) : tensor;
  auto& hooks = at::globalContext();
  at::Generator generator =
      tensor.is_cuda()
          ? hooks.getAcceleratorHooksInterface(at::kCUDA).getNewGenerator(tensor.device().index())
          : at::detail::createCPUGenerator();
  generator.set_current_seed(seed);
  const at::Tensor moved = at::empty(wide.sizes(), wide.options()).uniform_(-1, 1, generator);
  moved.mul_(size).mul_(wide).add_(wide);
  // Whole numbers stay, or masks and counts would drown everything, and none is crossed, so that
  // a probability stays one. An infinity would have become NaN.
  moved.clamp_(wide.floor(), wide.ceil());
  tensor.copy_(moved.where(wide.isfinite(), wide));
}

}  // namespace

void jitter(std::string_view name, const std::vector<at::Tensor>& inputs,
            const std::vector<at::Tensor>& outputs, std::uint64_t seed, bool mirrored) {
  // A copy that narrows its type rounds, and a compiler may leave that out.
  const bool copies = name == "_to_copy" || name == "copy_";
  if (is_exact(name) && !copies) return;
  for (const at::Tensor& output : outputs) {
    ++seed;
    if (why_unreadable(output) || output.numel() == 0 || is_lazy(output)) continue;
    const at::Tensor real = output.is_complex() ? at::view_as_real(output) : output;
    if (!real.is_floating_point() || real.element_size() < 2) continue;
    if (copies && (inputs.empty() || inputs.back().element_size() <= output.element_size()))
      continue;
    if (at::has_internal_overlap(real) == at::MemOverlap::Yes) continue;
    shake(real, amplitude(name, inputs, real) * (mirrored ? -1 : 1), seed);
  }
}

}  // namespace gradaudit
