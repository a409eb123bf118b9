// The walk over a large transposed or channels-last tensor; walks.cuh says what a walk is.
//
// Such a tensor is planes of rows, and neighbouring rows are neighbours in memory. So each lane
// takes `kRows` of a group, and a warp's loads coalesce. A warp stops wherever its first lane
// has a chunk of the warp's residue: in each group at most once a lap, which is kResidues chunks.
#pragma once

#include "src/cuda/plain_sums.cuh"

namespace gradaudit::cuda {

// Indices and offsets fit in 31 bits, and each plane starts with a whole chunk.
struct Crosswise {
  Layout layout;
  unsigned groups;  // Of one plane.
  unsigned laps;    // Of one group.
  Divisor by_groups;
  Divisor by_laps;
  unsigned all_laps;
  unsigned laps_of_warp;  // The grid has kResidues warps for each such stretch of all laps.
};

// Two rows a lane are for 16-bit scalars, aligned as pairs, in rows of whole chunks.
template <typename Format, int kRows>
class CrosswiseWalk {
 public:
  using Bits = typename Format::Bits;
  static constexpr int kSketches = kRows;
  static constexpr bool kWholeTile = false;

  __device__ __forceinline__ CrosswiseWalk(const Crosswise& plan, unsigned block)
      : plan_(plan),
        warp_(block * kWarps + threadIdx.x / 32),
        lane_(threadIdx.x % 32),
        width_(static_cast<unsigned>(plan.layout.sizes[0])),
        lane_chunk_((lane_ * kRows * width_ + kChunk - 1) / kChunk),
        lane_column_(kRows == 1 ? lane_chunk_ * kChunk - lane_ * width_ : 0) {}

  [[nodiscard]] __device__ __forceinline__ unsigned residue(int row) const {
    return (warp_ + first_chunk(row)) % kResidues;
  }

  __device__ __forceinline__ bool read(PlainSums<Format, kRows>& sums) const {
    constexpr int kInFlight = kRows == 1 ? 3 : 2;
    __shared__ Stop routes[kWarps][kMostChunks + kInFlight];
    Stop* route = routes[threadIdx.x / 32];
    unsigned count = 0;
    search([&](unsigned finders, const Stop& stop) {
      const unsigned at = count + __popc(finders & ((1U << lane_) - 1));
      if (((finders >> lane_) & 1U) != 0 && at < kMostChunks) route[at] = stop;
      count += __popc(finders);
    });
    if (count > kMostChunks) return false;
    if (lane_ < kInFlight) route[count + lane_] = {};
    __syncwarp();

    const auto stride = static_cast<unsigned>(plan_.layout.strides[0]);
    const Bits* row =
        static_cast<const Bits*>(plan_.layout.data) + (lane_ * kRows + lane_column_ * stride);
    for (unsigned first = 0; first < count; first += kInFlight) {
      // Whole registers, or packing would wait for each chunk's loads before the next's start.
      unsigned loaded[kInFlight][kChunk];
      bool is_whole[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const Stop stop = route[first + i];
        is_whole[i] = lane_ * kRows < stop.rows && lane_column_ + kChunk <= stop.columns;
        // Other lanes load the tensor's first chunk, which is cheaper than a branch.
        const Bits* address =
            is_whole[i] ? row + stop.offset : static_cast<const Bits*>(plan_.layout.data);
#pragma unroll
        for (int j = 0; j < kChunk; ++j) {
          loaded[i][j] =
              __ldg(reinterpret_cast<const Unsigned*>(address + std::uint64_t{stride} * j));
        }
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (is_whole[i]) add_loaded(loaded[i], route[first + i].index, sums);
      }
    }
    // Chunks that run on into the next row.
    for (unsigned i = 0; kRows == 1 && width_ % kChunk != 0 && i < count; ++i) {
      if (!has_chunk(route[i]) || lane_column_ + kChunk <= route[i].columns) continue;
      const unsigned index = route[i].index + lane_chunk_;
      sums.add(gather<Bits>(plan_.layout, index), index);
    }
    return true;
  }

  template <typename Add>
  __device__ __forceinline__ void visit(int row, Add add) const {
    search([&](unsigned finders, const Stop& own) {
      for (; finders != 0; finders &= finders - 1) {
        const int finder = __ffs(static_cast<int>(finders)) - 1;
        const Stop stop{.index = __shfl_sync(~0U, own.index, finder),
                        .rows = __shfl_sync(~0U, own.rows, finder),
                        .columns = __shfl_sync(~0U, own.columns, finder)};
        if (!has_chunk(stop)) continue;
        const unsigned index = stop.index + first_chunk(row);
        add(gather<Bits>(plan_.layout, index), index, scalars_in_chunk(index, plan_.layout.count));
      }
    });
  }

 private:
  using Unsigned = std::conditional_t<sizeof(Bits) * kRows == 2, std::uint16_t, std::uint32_t>;

  // The first lane's chunk, and how many rows and columns there are from it on.
  struct alignas(16) Stop {
    unsigned index;
    unsigned offset;
    unsigned rows;
    unsigned columns;
  };

  [[nodiscard]] __device__ __forceinline__ unsigned first_chunk(int row) const {
    return lane_chunk_ + row * (width_ / kChunk);
  }

  __device__ __forceinline__ void add_loaded(const unsigned (&loaded)[kChunk], unsigned index,
                                             PlainSums<Format, kRows>& sums) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      Chunk<unsigned, kChunk * sizeof(Bits) / sizeof(unsigned)> words;
#pragma unroll
      for (int i = 0; i < static_cast<int>(sizeof words / sizeof(unsigned)); ++i) {
        if constexpr (sizeof(Bits) == 2) {
          words.bits[i] = __byte_perm(loaded[2 * i], loaded[2 * i + 1], row == 0 ? 0x5410 : 0x7632);
        } else {
          words.bits[i] = loaded[i];
        }
      }
      sums.add_unsigned_zeros(with_unsigned_zeros<Format>(bits_as<Vectors<Bits>>(words)),
                              index + first_chunk(row), row);
    }
  }

  [[nodiscard]] __device__ __forceinline__ bool has_chunk(const Stop& stop) const {
    return lane_ * kRows < stop.rows && lane_column_ < stop.columns;
  }

  // Most laps have no stop, so each lane tries another. `found` gets the lanes that have one.
  template <typename Found>
  __device__ __forceinline__ void search(Found found) const {
    const Layout& layout = plan_.layout;
    const auto height = static_cast<unsigned>(layout.sizes[1]);
    const unsigned begin = warp_ / kResidues * plan_.laps_of_warp;
    const unsigned end = min(begin + plan_.laps_of_warp, plan_.all_laps);
    for (unsigned first = begin; first < end; first += 32) {
      const unsigned lap = first + lane_;
      const unsigned group = plan_.by_laps.divide(lap);
      const unsigned plane = plan_.by_groups.divide(group);
      const unsigned row = (group - plane * plan_.groups) * 32 * kRows;
      const unsigned start = (plane * height + row) * width_ / kChunk;
      const unsigned along = (warp_ % kResidues + kResidues - start % kResidues) % kResidues +
                             (lap - group * plan_.laps) * kResidues;
      const unsigned column = along * kChunk;
      const unsigned offset = plane * static_cast<unsigned>(layout.strides[2]) + row +
                              column * static_cast<unsigned>(layout.strides[0]);
      found(__ballot_sync(~0U, lap < end && column < width_),
            Stop{start + along, offset, height - row, width_ - column});
    }
  }

  const Crosswise& plan_;
  unsigned warp_;
  unsigned lane_;
  unsigned width_;
  unsigned lane_chunk_;   // The first that starts in this lane's row, counted from its group's.
  unsigned lane_column_;  // Where it starts.
};

}  // namespace gradaudit::cuda
