// Tensors whose values lie in other, plain tensors.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "src/site.h"

namespace at {
class Tensor;
}

namespace gradaudit {

// Each with what it adds to the site's name, such as "[_scale]".
using Parts = std::vector<std::pair<std::string, at::Tensor>>;

// Only Python can look into a wrapper subclass. Call it before any probe runs.
void set_subclass_reader(std::function<Parts(const at::Tensor&)> reader);

// Whether `parts_of` may find some.
bool may_have_parts(const at::Tensor& tensor, Kind kind);

// A sparse tensor as a dense one, or the tensors within a subclass. Empty if there are none.
Parts parts_of(const at::Tensor& tensor);

}  // namespace gradaudit
