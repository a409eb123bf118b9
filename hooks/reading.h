// Shows a tensor to a recorder.
#pragma once

#include <functional>

#include "src/recorders/recorder.h"

namespace at {
class Tensor;
}

namespace gradaudit {

// Appends a tensor to the recorder's log, on its device's current stream. Keeps no reference to it.
// With `before_reading`, the read is left for `flush` if it can be, and the tensor must live until
// then; if it cannot, that is called first.
void read_into(Recorder& recorder, const at::Tensor& tensor, const Site& site,
               const at::Tensor* unless, const std::function<void()>& before_reading = {});

}  // namespace gradaudit
