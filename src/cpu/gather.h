// Copies part of a strided tensor into logical order.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>

#include "src/view.h"

namespace gradaudit::cpu {

// As in a transposed or channels-last tensor, whose neighbouring rows share their cache lines.
inline bool is_crosswise(const Layout& layout) {
  return layout.dims > 1 && layout.strides[1] == 1 && layout.strides[0] != 1;
}

// So much of each of its columns is read at once.
inline constexpr std::size_t kBytesAcross = 256;

// Turns a square whose sides have 16 bytes. Interleaving its halves over and over does that.
template <std::size_t kSize>
[[gnu::always_inline]] inline void transpose(const std::byte* in, std::byte* out,
                                             std::size_t out_stride) {
  constexpr std::size_t kSide = 16 / kSize;
  using Unit = std::conditional_t<kSize == 2, std::uint16_t, std::uint32_t>;
  using Line [[gnu::vector_size(16)]] = Unit;
  Line lines[kSide];
  for (std::size_t i = 0; i < kSide; ++i)
    std::memcpy(&lines[i], in + i * kBytesAcross, sizeof(Line));
  for (std::size_t round = 1; round < kSide; round *= 2) {
    Line mixed[kSide];
    for (std::size_t i = 0; i < kSide / 2; ++i) {
      const Line one = lines[i];
      const Line other = lines[i + kSide / 2];
      if constexpr (kSize == 2) {
        mixed[2 * i] = __builtin_shufflevector(one, other, 0, 8, 1, 9, 2, 10, 3, 11);
        mixed[2 * i + 1] = __builtin_shufflevector(one, other, 4, 12, 5, 13, 6, 14, 7, 15);
      } else {
        mixed[2 * i] = __builtin_shufflevector(one, other, 0, 4, 1, 5);
        mixed[2 * i + 1] = __builtin_shufflevector(one, other, 2, 6, 3, 7);
      }
    }
    std::ranges::copy(mixed, lines);
  }
  for (std::size_t i = 0; i < kSide; ++i)
    std::memcpy(out + i * out_stride, &lines[i], sizeof(Line));
}

// Copies `rows` whole rows of `run` units. Within a row they are `stride` bytes apart.
template <std::size_t kSize>
void gather_rows(const std::byte* in, std::int64_t stride, std::size_t rows, std::size_t run,
                 std::byte* out) {
  constexpr std::size_t kSide = kSize == 2 || kSize == 4 ? 16 / kSize : 0;
  constexpr std::size_t kColumns = 128;
  constexpr std::size_t kColumnsAhead = 16;
  const auto place = [=](std::size_t row, std::size_t column) {
    return in + static_cast<std::int64_t>(column) * stride + row * kSize;
  };
  for (std::size_t first = 0; first < run; first += kColumns) {
    const std::size_t columns = std::min(kColumns, run - first);
    std::size_t turned_rows = 0;
    std::size_t turned_columns = 0;
    if constexpr (kSide > 0) {
      turned_rows = rows / kSide * kSide;
      turned_columns = turned_rows > 0 ? columns / kSide * kSide : 0;
      // Where the stride is a power of two, the columns' own cache lines would evict each other.
      alignas(64) std::byte block[kColumns][kBytesAcross];
      for (std::size_t i = 0; i < turned_columns; ++i) {
        const std::size_t ahead = std::min(first + i + kColumnsAhead, run - 1);
        for (std::size_t row = 0; row < rows; row += 64 / kSize)
          __builtin_prefetch(place(row, ahead), 0, 2);
        std::memcpy(block[i], place(0, first + i), rows * kSize);
      }
      for (std::size_t row = 0; row < turned_rows; row += kSide) {
        for (std::size_t i = 0; i < turned_columns; i += kSide)
          transpose<kSize>(&block[i][row * kSize], out + (row * run + first + i) * kSize,
                           run * kSize);
      }
    }
    for (std::size_t row = 0; row < rows; ++row) {
      for (std::size_t i = row < turned_rows ? turned_columns : 0; i < columns; ++i)
        std::memcpy(out + (row * run + first + i) * kSize, place(row, first + i), kSize);
    }
  }
}

// Copies `count` units of `kSize` bytes from logical position `first` on. memcpy allows any
// alignment.
template <std::size_t kSize>
void gather(const Layout& layout, std::uint64_t first, std::uint64_t count, std::byte* out) {
  constexpr auto kBytes = static_cast<std::int64_t>(kSize);
  const std::int64_t stride = layout.strides[0] * kBytes;
  while (count > 0) {
    std::uint64_t run = 0;
    const auto* in =
        static_cast<const std::byte*>(layout.data) + layout.offset(first, run) * kBytes;
    run = std::min(run, count);
    std::uint64_t rows = 1;
    if (is_crosswise(layout) && run == layout.sizes[0]) {
      const std::uint64_t left = layout.sizes[1] - first / run % layout.sizes[1];
      rows = std::min({count / run, kBytesAcross / kSize, left});
    }
    if (stride == kBytes) {
      std::memcpy(out, in, run * kSize);
    } else {
      gather_rows<kSize>(in, stride, rows, run, out);
    }
    out += rows * run * kSize;
    first += rows * run;
    count -= rows * run;
  }
}

}  // namespace gradaudit::cpu
