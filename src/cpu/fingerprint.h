// Reads tensors in host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "src/fingerprint.h"
#include "src/view.h"

namespace gradaudit::cpu {

// Calls `work(begin, end)` on ranges that cover [0, count), on any threads, and waits for them.
using Work = std::function<void(std::int64_t begin, std::int64_t end)>;
using ParallelFor = std::function<void(std::int64_t count, const Work& work)>;

// Without `parallel_for`, it runs on the calling thread.
Fingerprint fingerprint(const View& view, const ParallelFor& parallel_for = nullptr);

// The elements' bytes in row-major order.
std::vector<std::byte> copy_values(const View& view);

}  // namespace gradaudit::cpu
