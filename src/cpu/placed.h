// Reads a shard in host memory by its positions in the whole tensor.
#pragma once

#include "src/cpu/fingerprint.h"
#include "src/placement.h"

namespace gradaudit::cpu {

Fingerprint fingerprint(const View& view, const Placement& placement,
                        const ParallelFor& parallel_for = nullptr);

}  // namespace gradaudit::cpu
