#include "hooks/leaf_hook.h"

#include <torch/csrc/autograd/variable.h>

#include <utility>

#include "hooks/grad_hook.h"

namespace gradaudit {
namespace {

namespace autograd = torch::autograd;

// A tensor has one slot for a post-accumulate hook, so this one carries what was there.
struct AccumulatedHook final : autograd::PostAccumulateGradHook {
  AccumulatedHook(Site site, RecorderId recorder, std::unique_ptr<PostAccumulateGradHook> next)
      : site(std::move(site)), recorder(recorder), next(std::move(next)) {}

  // Ours goes first: a user's hook may run the optimizer and clear the gradient.
  void operator()(const at::Tensor& leaf) override {
    if (leaf.grad().defined()) observe(leaf.grad(), site, recorder);
    if (next) (*next)(leaf);
  }

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override {
    if (next) next->compiled_args(args);
  }

  void apply_with_saved(at::Tensor& leaf,
                        torch::dynamo::autograd::SwapSavedVariables& saved) override {
    if (next) next->apply_with_saved(leaf, saved);
  }

  Site site;
  RecorderId recorder;
  std::unique_ptr<PostAccumulateGradHook> next;
};

void unchain(std::unique_ptr<autograd::PostAccumulateGradHook>& first, const void* hook) {
  auto* slot = &first;
  while (auto* ours = dynamic_cast<AccumulatedHook*>(slot->get())) {
    if (ours == hook) {
      *slot = std::exchange(ours->next, nullptr);
      return;
    }
    slot = &ours->next;
  }
}

}  // namespace

struct LeafHook::Attachment {
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> leaf;
  const void* hook = nullptr;  // Owned by the tensor, and only ever compared.
};

LeafHook::LeafHook(const at::Tensor& leaf, Site site, RecorderId recorder)
    : attachment_(new Attachment{decltype(Attachment::leaf)(leaf.getIntrusivePtr())}) {
  TORCH_CHECK_VALUE(leaf.is_leaf(), "'", site.name, "' is not a leaf tensor, so it has no .grad");
  autograd::impl::materialize_autograd_meta(leaf);
  if (site.kind == Kind::AccumulatedGrad) {
    auto& slot = autograd::impl::post_acc_grad_hooks(leaf);
    slot = std::make_unique<AccumulatedHook>(std::move(site), recorder, std::move(slot));
    attachment_->hook = slot.get();
  } else {
    auto& hooks = autograd::impl::hooks(leaf);
    hooks.push_back(std::make_unique<GradHook>(std::move(site), recorder, 0));
    attachment_->hook = hooks.back().get();
  }
}

LeafHook::~LeafHook() {
  const at::Tensor leaf(attachment_->leaf.lock());
  auto* meta = leaf.defined() ? autograd::impl::get_autograd_meta(leaf) : nullptr;
  if (meta == nullptr) return;
  std::erase_if(meta->hooks_, [this](const auto& hook) { return hook.get() == attachment_->hook; });
  unchain(meta->post_acc_grad_hooks_, attachment_->hook);
}

}  // namespace gradaudit
