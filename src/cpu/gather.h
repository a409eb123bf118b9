// Copies part of a strided tensor into logical order.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "src/view.h"

namespace gradaudit::cpu {

// Copies `count` units of `kSize` bytes from logical position `first` on. memcpy allows any
// alignment.
template <std::size_t kSize>
void gather(const Layout& layout, std::uint64_t first, std::uint64_t count, std::byte* out) {
  constexpr auto kBytes = static_cast<std::int64_t>(kSize);
  constexpr std::uint64_t kPerCacheLine = 64 / kSize;
  const std::int64_t stride = layout.strides[0] * kBytes;
  while (count > 0) {
    std::uint64_t run = 0;
    const auto* in =
        static_cast<const std::byte*>(layout.data) + layout.offset(first, run) * kBytes;
    run = std::min(run, count);
    // In a transposed or channels-last tensor, neighbouring rows share their cache lines.
    std::uint64_t rows = 1;
    if (layout.dims > 1 && layout.strides[1] == 1 && run == layout.sizes[0]) {
      rows =
          std::min({count / run, kPerCacheLine, layout.sizes[1] - first / run % layout.sizes[1]});
    }
    if (stride == kBytes && rows == 1) {
      std::memcpy(out, in, run * kSize);
    } else {
      for (std::uint64_t block = 0; block < run; block += 8) {
        for (std::uint64_t row = 0; row < rows; ++row) {
          for (std::uint64_t i = block; i < std::min(block + 8, run); ++i) {
            std::memcpy(out + (row * run + i) * kSize,
                        in + static_cast<std::int64_t>(i) * stride + row * kSize, kSize);
          }
        }
      }
    }
    out += rows * run * kSize;
    first += rows * run;
    count -= rows * run;
  }
}

}  // namespace gradaudit::cpu
