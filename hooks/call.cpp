#include "hooks/call.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <initializer_list>

#include "hooks/tensors.h"

namespace gradaudit {
namespace {

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

bool is_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

bool has_alias(const c10::Argument& argument) {
  return argument.alias_info() != nullptr;
}

void add_tensors(c10::ArrayRef<c10::IValue> values, std::vector<at::Tensor>& tensors) {
  for (const c10::IValue& value : values) {
    if (is_tensor(value)) tensors.push_back(value.toTensor());
    if (value.isList()) add_tensors(value.toListRef(), tensors);
    if (value.isTuple()) add_tensors(value.toTupleRef().elements().asArrayRef(), tensors);
  }
}

}  // namespace

Signature::Signature(c10::FunctionSchema declared)
    : schema(std::move(declared)),
      space(schema.name().substr(0, schema.name().find(':'))),
      name(schema.name().substr(schema.name().rfind(':') + 1)),
      is_constant(name == "lift_fresh"),
      is_view(!is_constant && std::ranges::any_of(schema.arguments(), has_alias) &&
              std::ranges::none_of(schema.arguments(), is_written)) {}

Signature::Signature(const c10::OperatorHandle& op) : Signature(op.schema()) {
  is_random = op.hasTag(at::Tag::nondeterministic_seeded);
  changes_only_shape = op.hasTag(at::Tag::inplace_view);
}

Signature Signature::of_higher_order(const std::string& name) {
  const c10::Argument operands("operands", c10::ListType::ofTensors());
  return Signature(c10::FunctionSchema("higher_order::" + name, "", {operands}, {}));
}

std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  add_tensors(values, tensors);
  return tensors;
}

template <typename Test>
std::vector<Operand> Call::operands(const Test& is_wanted) const {
  std::vector<Operand> found;
  for (std::size_t i = 0; i < arguments_.size(); ++i) {
    const c10::Argument& argument = op_->schema.arguments().at(i);
    const c10::IValue& value = arguments_[i];
    if (!is_wanted(argument)) continue;
    if (is_tensor(value)) found.push_back({argument.name(), -1, value.toTensor()});
    if (!value.isList()) continue;
    for (int position = 0; const c10::IValue& item : value.toListRef()) {
      if (is_tensor(item)) found.push_back({argument.name(), position, item.toTensor()});
      ++position;
    }
  }
  return found;
}

bool Call::is_allocation() const {
  return op_->space == "aten" && is_one_of(op_->name, {"empty", "empty_like", "empty_strided",
                                                       "new_empty", "new_empty_strided"});
}

std::vector<Operand> Call::reads() const {
  const std::string& name = op_->name;
  const bool takes_only_shape = name.ends_with("_like") || name.starts_with("new_");
  const bool fills = is_one_of(name, {"bernoulli_", "copy_", "exponential_", "fill_", "normal_",
                                      "random_", "uniform_", "zero_"});
  const bool ignores_self = takes_only_shape || fills || op_->is_constant;
  return operands([ignores_self](const c10::Argument& argument) {
    return !argument.is_out() && !(ignores_self && argument.name() == "self");
  });
}

bool Call::is_training_batch_norm() const {
  const auto has = [this](const char* part) { return op_->name.find(part) != std::string::npos; };
  if (!has("batch_norm") || has("backward")) return false;
  const std::optional<int> training = op_->schema.argumentIndexWithName("training");
  return training && arguments_.at(*training) == c10::IValue(true);
}

std::vector<Operand> Call::writes() const {
  if (op_->changes_only_shape) return {};
  // The schemas of collectives, of FSDP's copy and of batch norm do not own up to their writes.
  const bool is_collective = op_->space == "c10d" && op_->name.ends_with('_');
  const bool gathers = op_->name == "all_gather_copy_in";
  const bool trains = is_training_batch_norm();
  return operands([&](const c10::Argument& argument) {
    if (is_collective) return &argument == op_->schema.arguments().data();
    if (gathers) return argument.name() == "all_gather_output";
    return is_written(argument) || (trains && argument.name().starts_with("running_"));
  });
}

std::vector<bool> Call::are_new(std::span<const at::Tensor> results) const {
  if (results.empty()) return {};
  std::vector<StorageId> given;
  for (const at::Tensor& tensor : tensors()) given.push_back(storage_id(tensor));
  std::ranges::sort(given);
  std::vector<bool> answers;
  for (const at::Tensor& result : results) {
    const StorageId storage = storage_id(result);
    answers.push_back(storage == kNoStorage || !std::ranges::binary_search(given, storage));
  }
  return answers;
}

std::vector<at::Tensor> Call::outputs(std::span<const at::Tensor> results) const {
  const std::vector<bool> is_new = are_new(results);
  std::vector<at::Tensor> found;
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (is_new[i]) found.push_back(results[i]);
  }
  for (Operand& written : writes()) found.push_back(std::move(written.tensor));
  return found;
}

}  // namespace gradaudit
