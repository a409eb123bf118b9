#include "hooks/jitter.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <string>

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

// The floating-point inputs that can take part in arithmetic with `wide`.
std::vector<at::Tensor> operands(std::vector<at::Tensor> inputs, const at::Tensor& wide) {
  std::erase_if(inputs, [&wide](const at::Tensor& input) {
    return why_unreadable(input) || !input.is_floating_point() || input.element_size() < 2 ||
           input.device() != wide.device() || input.numel() == 0;
  });
  return inputs;
}

// Up to which magnitude whole numbers stay, and no value crosses one, so that masks, counts and
// probabilities remain what they are. In a narrow type, large values are whole by rounding alone:
// there, a count is known by its whole inputs.
at::Tensor bound_of_counts(const std::vector<at::Tensor>& inputs, double size,
                           const at::Tensor& wide) {
  if (size < info(DType::Float16).eps) return wide.new_full({}, 1 / (16 * size));
  at::Tensor bound = wide.new_full({}, 1 / size);
  for (const at::Tensor& input : operands(inputs, wide))
    bound = bound.where(input.eq(input.round()).all(), 1);
  return bound;
}

constexpr double kSmallestNormalHalf = 0x1p-14;

// Among values that are all below float16's normal range, a zero has most likely underflowed. If
// all are zero, the product of the op's inputs tells how large they could have been.
at::Tensor has_underflowed(const std::vector<at::Tensor>& inputs, const at::Tensor& magnitude) {
  at::Tensor product = magnitude.new_ones({});
  for (const at::Tensor& input : operands(inputs, magnitude))
    product.mul_(input.abs().max().to(at::kFloat));
  at::Tensor largest = magnitude.max();
  largest = largest.where(largest.ne(0), product);
  return largest.gt(0).logical_and_(largest.lt(kSmallestNormalHalf));
}

at::Tensor pattern_for(const at::Tensor& wide, std::uint64_t seed) {
  auto& hooks = at::globalContext();
  at::Generator generator =
      wide.is_cuda()
          ? hooks.getAcceleratorHooksInterface(at::kCUDA).getNewGenerator(wide.device().index())
          : at::detail::createCPUGenerator();
  generator.set_current_seed(seed);
  return at::empty(wide.sizes(), wide.options()).uniform_(-1, 1, generator);
}

void shake(const at::Tensor& tensor, const std::vector<at::Tensor>& inputs, double size,
           std::uint64_t seed, bool mirrored) {
  constexpr double kLargestHalf = 65504;
  const bool is_half = tensor.scalar_type() == at::kHalf;
  const at::Tensor wide = tensor.element_size() < 4 ? tensor.to(at::kFloat) : tensor;
  const at::Tensor magnitude = wide.abs();
  at::Tensor stays = wide.isfinite().logical_not_();
  // A backward has no attention masks, and a scaled gradient may be as large as one.
  if (torch::autograd::get_current_graph_task_id() == -1 || at::GradMode::is_enabled()) {
    stays.logical_or_(wide.le(is_half ? format::kHalfMaskLimit : format::kUsualMaskLimit));
  }
  // Below its normal range, a type's spacing no longer shrinks with the value.
  const at::Tensor reach = is_half ? magnitude.clamp_min(kSmallestNormalHalf) : magnitude;
  at::Tensor moved = pattern_for(wide, seed).mul_(mirrored ? -size : size).mul_(reach).add_(wide);
  at::Tensor is_bounded = magnitude.le(bound_of_counts(inputs, size, wide));
  if (is_half) {
    is_bounded.logical_and_(has_underflowed(inputs, magnitude).logical_not_());
    moved.clamp_(-kLargestHalf, kLargestHalf);
  }
  moved = moved.clamp(wide.floor(), wide.ceil()).where(is_bounded, moved);
  tensor.copy_(wide.where(stays, moved));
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
  for (const at::Tensor& output : outputs) {
    ++seed;
    if (why_unreadable(output) || output.numel() == 0 || is_lazy(output)) continue;
    const at::Tensor real = output.is_complex() ? at::view_as_real(output) : output;
    if (!real.is_floating_point() || real.element_size() < 2) continue;
    if (copies && (inputs.empty() || inputs.back().element_size() <= output.element_size()))
      continue;
    if (at::has_internal_overlap(real) == at::MemOverlap::Yes) continue;
    shake(real, inputs, std::max(amplitude(name, inputs, real), least_eps), seed, mirrored);
  }
}

}  // namespace gradaudit
