// Which chunks a thread reads, and how it loads them. A walk is one thread's part of one tensor:
//
//   kSketches         how many residues the thread has
//   kWholeTile        whether a warp's residues are those of one class, and so hit each bucket once
//   residue(n)        of all chunks of its nth sketch
//   read(sums)        adds its chunks to PlainSums, quickly; false if it could not
//   visit(n, add)     calls add(chunk, index, count) for each chunk of the nth
#pragma once

#include <algorithm>

#include "src/cuda/plain_sums.cuh"

namespace gradaudit::cuda {

// PlainSums counts chunks in 32 bits, with room for a walk to step past the end.
inline constexpr std::uint64_t kMostPlainScalars = std::uint64_t{1} << 34;

// More than the offset of any scalar.
inline std::uint64_t reach(const Layout& layout) {
  std::uint64_t sum = 1;
  for (int dim = 0; dim < layout.dims; ++dim) sum += layout.sizes[dim] * layout.strides[dim];
  return sum;
}

// Warp w takes tiles w, w + warps, and so on. `warps` is a multiple of kClasses unless there is one
// for each tile.
struct ByTiles {
  static constexpr int kSketches = 1;
  static constexpr bool kWholeTile = true;

  __device__ __forceinline__ ByTiles(unsigned block, unsigned warps)
      : first(block * kThreads + threadIdx.x), stride(warps * 32) {}

  [[nodiscard]] __device__ __forceinline__ unsigned residue(int /*sketch*/) const {
    return first % kResidues;
  }
  [[nodiscard]] __device__ __forceinline__ bool is_idle() const { return first >= stride; }

  unsigned first;
  unsigned stride;
};

// Where the chunks of an aligned tensor without gaps lie.
struct Dense {
  const void* data;
  std::uint64_t scalars;

  template <typename Bits>
  static bool suit(const Layout& layout) {
    return layout.dense() && layout.count < kMostPlainScalars &&
           is_aligned(static_cast<const Bits*>(layout.data));
  }

  static Dense of(const Layout& layout) { return {layout.data, layout.count}; }

  [[nodiscard]] __device__ __forceinline__ unsigned place(unsigned index) const { return index; }
};

// The same for aligned runs of whole chunks, such as attention's heads, or a slice of columns.
struct InRuns {
  static constexpr int kOuterDims = 3;

  const void* data;
  std::uint64_t scalars;
  Divisor divisors[kOuterDims];
  unsigned jumps[kOuterDims];  // What a step of that dimension adds beyond its inner ones' steps.

  template <typename Bits>
  static bool suit(const Layout& layout) {
    const auto is_whole = [](std::int64_t scalars) { return scalars % kChunk == 0; };
    return layout.dims <= kOuterDims + 1 && layout.strides[0] == 1 && layout.count > 0 &&
           layout.sizes[0] % kChunk == 0 && is_aligned(static_cast<const Bits*>(layout.data)) &&
           std::all_of(layout.strides + 1, layout.strides + layout.dims, is_whole) &&
           std::max(layout.count, reach(layout)) < kMostPlainScalars;
  }

  static InRuns of(const Layout& layout) {
    InRuns runs{layout.data, layout.count};
    for (int dim = 1; dim < layout.dims; ++dim) {
      const std::uint64_t inner = layout.sizes[dim - 1];
      runs.divisors[dim - 1] = Divisor(dim == 1 ? inner / kChunk : inner);
      runs.jumps[dim - 1] = layout.strides[dim] / kChunk - inner * layout.strides[dim - 1] / kChunk;
    }
    return runs;
  }

  [[nodiscard]] __device__ __forceinline__ unsigned place(unsigned index) const {
    unsigned sum = index;
#pragma unroll
    for (int dim = 0; dim < kOuterDims; ++dim) {
      index = divisors[dim].divide(index);
      sum += index * jumps[dim];
    }
    return sum;
  }
};

// For `Chunks` that say where each aligned chunk lies. It goes from the tensor's end to its start:
// the kernel before has left the end in the cache, and the next will want the start.
template <typename Format, typename Chunks>
struct VectorWalk : ByTiles {
  using Bits = typename Format::Bits;

  unsigned depth;
  const Chunks& chunks;

  [[nodiscard]] __device__ __forceinline__ const Bits* address(unsigned index) const {
    return static_cast<const Bits*>(chunks.data) + std::uint64_t{chunks.place(index)} * kChunk;
  }

  [[nodiscard]] __device__ __forceinline__ Chunk<Bits> load_part(unsigned index, int count) const {
    Chunk<Bits> chunk{};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (i < count) chunk.bits[i] = __ldg(address(index) + i);
    }
    return chunk;
  }

  __device__ __forceinline__ bool read(PlainSums<Format, 1>& sums) const {
    constexpr int kInFlight = 64 / sizeof(Chunk<Bits>);
    if (is_idle()) return true;
    const auto whole = static_cast<unsigned>(chunks.scalars / kChunk);
    const unsigned last = first + (depth - 1) * stride;
    // An index that has passed the start wraps around, and so is not below `whole`.
    unsigned ahead = last < whole ? last : last - stride;
    unsigned index = ahead;
    Vectors<Bits> next[kInFlight] = {};
    const auto load_next = [&] {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, ahead -= stride) {
        if (ahead < whole) next[i].load(address(ahead));
      }
    };
    load_next();
    while (index < whole) {
      // A thread can only wait for all its loads at once, so it takes these before it starts more.
      Vectors<Bits> arrived[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) arrived[i] = with_unsigned_zeros<Format>(next[i]);
      load_next();
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, index -= stride) {
        if (i > 0 && index >= whole) break;
        sums.add_unsigned_zeros(arrived[i], index);
      }
    }
    const int rest = chunks.scalars % kChunk;
    if (last == whole && rest > 0) sums.add(load_part(last, rest), last, rest);
    return true;
  }

  template <typename Add>
  __device__ __forceinline__ void visit(int /*sketch*/, Add add) const {
    if (is_idle()) return;
    for (unsigned index = first; std::uint64_t{index} * kChunk < chunks.scalars; index += stride) {
      const int count = scalars_in_chunk(index, chunks.scalars);
      Vectors<Bits> loaded;
      if (count == kChunk) loaded.load(address(index));
      add(count == kChunk ? loaded.chunk() : load_part(index, count), index, count);
    }
  }
};

// For any layout. It is quick where the innermost dimension has no gaps.
template <typename Format>
struct StridedWalk : ByTiles {
  using Bits = typename Format::Bits;

  const Layout& layout;

  [[nodiscard]] __device__ __forceinline__ Chunk<Bits> load(std::uint64_t index) const {
    std::uint64_t run = 0;
    const Bits* address =
        static_cast<const Bits*>(layout.data) + layout.offset(index * kChunk, run);
    if (run < kChunk) return gather<Bits>(layout, index);
    if (layout.strides[0] == 1 && is_aligned(address)) {
      Vectors<Bits> loaded;
      loaded.load(address);
      return loaded.chunk();
    }
    Chunk<Bits> chunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) chunk.bits[i] = __ldg(address + i * layout.strides[0]);
    return chunk;
  }

  __device__ __forceinline__ bool read(PlainSums<Format, 1>& sums) const {
    if (layout.count >= kMostPlainScalars) return false;
    visit(0, [&sums](const Chunk<Bits>& chunk, std::uint64_t index, int count) {
      sums.add(chunk, static_cast<unsigned>(index), count);
    });
    return true;
  }

  template <typename Add>
  __device__ __forceinline__ void visit(int /*sketch*/, Add add) const {
    if (is_idle()) return;
    for (std::uint64_t index = first; index * kChunk < layout.count; index += stride) {
      add(load(index), index, scalars_in_chunk(index, layout.count));
    }
  }
};

}  // namespace gradaudit::cuda
