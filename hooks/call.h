// What one ATen call reads, writes and is told.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace c10 {
class OperatorHandle;
}

namespace gradaudit {

// It outlives the op's registration.
struct Signature {
  explicit Signature(c10::FunctionSchema declared);
  explicit Signature(const c10::OperatorHandle& op);

  // For an op that takes functions, and so has no schema: all its tensors as one list.
  static Signature of_higher_order(const std::string& name);

  c10::FunctionSchema schema;
  std::string space;  // "aten"
  std::string name;   // "add_"
  bool is_constant;   // It is how a tensor that the host made, as in torch.tensor(0.5), comes in.
  bool is_view;
  bool is_random = false;
  bool changes_only_shape = false;
};

// A tensor that a call takes or returns.
struct Operand {
  std::string_view argument;  // Empty for a result.
  int position = -1;          // In a list of tensors.
  at::Tensor tensor;
};

// All tensors in these values, and in their lists and tuples.
std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values);

class Call {
 public:
  // `arguments` has a value for each of the schema's.
  Call(std::shared_ptr<const Signature> op, std::vector<c10::IValue> arguments)
      : op_(std::move(op)), arguments_(std::move(arguments)) {}

  [[nodiscard]] const Signature& op() const { return *op_; }
  [[nodiscard]] const std::vector<c10::IValue>& arguments() const { return arguments_; }
  [[nodiscard]] std::vector<at::Tensor> tensors() const { return tensors_in(arguments_); }

  // Whether it launches no kernel, and leaves its result unwritten.
  [[nodiscard]] bool is_allocation() const;

  [[nodiscard]] std::vector<Operand> reads() const;

  // The arguments that it writes.
  [[nodiscard]] std::vector<Operand> writes() const;

  // For each result, whether it lies in no argument's memory.
  [[nodiscard]] std::vector<bool> are_new(std::span<const at::Tensor> results) const;

  // The new ones among its results, and the arguments that it writes.
  [[nodiscard]] std::vector<at::Tensor> outputs(std::span<const at::Tensor> results) const;

 private:
  template <typename Test>
  std::vector<Operand> operands(const Test& is_wanted) const;

  [[nodiscard]] bool is_training_batch_norm() const;

  std::shared_ptr<const Signature> op_;
  std::vector<c10::IValue> arguments_;
};

}  // namespace gradaudit
