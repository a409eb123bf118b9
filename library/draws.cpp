#include "library/draws.h"

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <optional>

#include "hooks/call.h"
#include "hooks/generators.h"

namespace gradaudit {
namespace {

// Callbacks are plain functions. Autograd's threads inherit them, and find no search here.
thread_local struct {
  std::optional<int> gpu;
  std::optional<std::uint64_t> first_mark;
} search;

std::unique_ptr<at::ObserverContext> note_call(const at::RecordFunction& call) {
  if (!search.gpu || search.first_mark) return nullptr;
  const c10::ArrayRef<c10::IValue> inputs(call.inputs().data(), call.inputs().size());
  if (std::ranges::any_of(tensors_in(inputs), &at::Tensor::requires_grad)) {
    search.first_mark = generator_mark(*search.gpu);
  }
  return nullptr;
}

}  // namespace

DrawSearch::DrawSearch(int gpu)
    : gpu_(gpu),
      callback_(
          at::addThreadLocalCallback(at::RecordFunctionCallback(note_call).needsInputs(true))) {
  search = {gpu};
}

DrawSearch::~DrawSearch() {
  at::removeCallback(callback_);
}

bool DrawSearch::found() const {
  return search.first_mark && *search.first_mark != generator_mark(gpu_);
}

}  // namespace gradaudit
