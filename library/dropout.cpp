#include "library/dropout.h"

#include <ATen/record_function.h>

#include <string_view>

namespace gradaudit {
namespace {

thread_local std::vector<double>* found = nullptr;  // Callbacks are plain functions.

// All kinds of dropout take the input, the rate and whether they are training.
std::unique_ptr<at::ObserverContext> note_call(const at::RecordFunction& call) {
  const std::string_view name = call.name();
  if (!name.ends_with("dropout") && !name.ends_with("dropout_")) return nullptr;
  const auto inputs = call.inputs();
  if (inputs.size() == 3 && inputs[1].isDouble() && inputs[1].toDouble() > 0 &&
      inputs[2].isBool() && inputs[2].toBool()) {
    if (found != nullptr) found->push_back(inputs[1].toDouble());
  }
  return nullptr;
}

}  // namespace

DropoutSearch::DropoutSearch(std::vector<double>& rates)
    : callback_(
          at::addThreadLocalCallback(at::RecordFunctionCallback(note_call).needsInputs(true))) {
  found = &rates;
}

DropoutSearch::~DropoutSearch() {
  at::removeCallback(callback_);
}

}  // namespace gradaudit
