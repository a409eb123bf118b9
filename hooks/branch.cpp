#include "hooks/branch.h"

#include <torch/csrc/autograd/custom_function.h>

#include "hooks/ops.h"

namespace gradaudit {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Outside an unnamed namespace, because its name shows in `grad_fn`.
struct Branch : torch::autograd::Function<Branch> {  // NOLINT(misc-use-internal-linkage)
  static at::Tensor forward(AutogradContext* context, const at::Tensor& tensor,
                            const std::string& name, RecorderId recorder) {
    context->saved_data["name"] = name;
    context->saved_data["recorder"] = recorder;
    context->set_materialize_grads(false);
    return tensor;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    if (grads[0].defined()) {
      observe(grads[0], {context->saved_data["name"].toStringRef(), Kind::Grad},
              context->saved_data["recorder"].toInt());
    }
    return {grads[0], {}, {}};
  }
};

at::Tensor branch(const at::Tensor& tensor, const std::string& name, RecorderId recorder) {
  return Branch::apply(tensor, name, recorder);
}

}  // namespace gradaudit
