// Between torch's tensors and the core's views.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "src/cuda/device_log.h"
#include "src/record.h"
#include "src/tape.h"
#include "src/view.h"

namespace at {
class Tensor;
}

namespace gradaudit {

// Says what the tensor is, like "a sparse tensor", if probes cannot read it.
std::optional<std::string> why_unreadable(const at::Tensor& tensor);

// Whether its memory does not hold its values: a lazy conjugate or negative, or zeros without any.
bool is_lazy(const at::Tensor& tensor);

// The same for all views of one storage while it lives.
StorageId storage_id(const at::Tensor& tensor);

// Of a readable tensor, which must outlive the view.
View view_of(const at::Tensor& tensor);

// A host copy of a record's values.
at::Tensor tensor_of(const Record& record);

// Its values as they lie, on the host or lent by a GPU's log. They must not be written to.
at::Tensor bytes_of(const Record& record);

cuda::Stream current_stream(int device);

// PyTorch's allocator of pinned memory goes on serving a capture that failed; this ends that.
void end_pinned_allocation_to_pool(std::pair<std::uint64_t, std::uint64_t> pool);

}  // namespace gradaudit
