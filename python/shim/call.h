// Between Python's values and the dispatcher's.
#pragma once

#include <ATen/core/ivalue.h>
#include <pybind11/pybind11.h>

namespace gradaudit {

// Keeps tensors, numbers, text, lists and tuples; a dtype becomes its name, and all else None.
// Torch's own conversion would make tensors of the numbers in `x * 0.5`.
c10::IValue to_value(pybind11::handle object);

}  // namespace gradaudit
