// The fingerprint kernel. A warp reads a tile at a time, a thread one chunk of it.
#include <algorithm>

#include "src/cuda/ring.h"
#include "src/cuda/runtime.h"
#include "src/scalar.h"

namespace gradaudit::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = 32 * kWarps;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr unsigned kAllLanes = 0xFFFFFFFFU;

// Float sums move into doubles after this many tiles, which bounds their rounding error.
constexpr int kTilesPerFlush = 32;

// With this padding, neither writing a row by lanes nor reading it by position has bank conflicts.
constexpr int kRowPitch = 34;

struct Shared {
  double rows[kWarps][kChunk * kRowPitch];  // Each warp's sketch, before rotation.
  double mask_sketch[kBuckets];
  Totals totals[kWarps];
  int rotations[kWarps];
  Counter entry;
  bool last;
};

template <typename Bits>
struct alignas(sizeof(Bits) == 1 ? 8 : 16) Chunk {
  Bits bits[kChunk];
};

// Sums of chunks that floats cannot take. It lives in local memory, and most threads never use it.
struct Careful {
  Totals totals;
  double sketch[kChunk];
  double mask_sketch[kChunk];
};

template <typename Bits>
__device__ __forceinline__ bool is_aligned(const Bits* address) {
  return reinterpret_cast<std::uintptr_t>(address) % alignof(Chunk<Bits>) == 0;
}

template <typename Bits>
__device__ __forceinline__ Chunk<Bits> load_aligned(const Bits* address) {
  using Vector = std::conditional_t<sizeof(Bits) == 1, uint2, uint4>;
  struct {
    Vector parts[sizeof(Chunk<Bits>) / sizeof(Vector)];
  } loaded;
#pragma unroll
  for (int i = 0; i < static_cast<int>(sizeof(loaded) / sizeof(Vector)); ++i) {
    loaded.parts[i] = __ldg(reinterpret_cast<const Vector*>(address) + i);
  }
  return bits_as<Chunk<Bits>>(loaded);
}

// Any `count` scalars from `first` on; the rest of the chunk is zero.
template <typename Bits, typename Index>
__device__ __forceinline__ Chunk<Bits> load_strided(const Layout& layout, Index first, int count) {
  const auto* data = static_cast<const Bits*>(layout.data);
  Index run = 0;
  const Bits* address = data + layout.offset(first, run);
  const std::int64_t stride = layout.strides[0];
  if (stride == 1 && run >= kChunk && is_aligned(address)) return load_aligned(address);

  Chunk<Bits> chunk{};
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (i >= count) break;
    if (run == 0) address = data + layout.offset(static_cast<Index>(first + i), run);
    chunk.bits[i] = __ldg(address);
    address += stride;
    --run;
  }
  return chunk;
}

template <typename Bits>
__device__ __noinline__ Chunk<Bits> load_any(const Layout& layout, std::uint64_t first, int count) {
  if (layout.count <= UINT32_MAX) {
    return load_strided<Bits>(layout, static_cast<std::uint32_t>(first), count);
  }
  return load_strided<Bits>(layout, first, count);
}

template <typename Format>
__device__ __noinline__ void add_carefully(Careful& careful, bool first_use,
                                           Chunk<typename Format::Bits> chunk, std::uint64_t index,
                                           int count) {
  if (first_use) careful = {};
  const double sign = chunk_sign(index) != 0 ? -1 : 1;
  Totals totals = careful.totals;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (i >= count) break;
    totals.add(Format::decode(chunk.bits[i], i), index * kChunk + i, Format::kMaskLimit, sign,
               careful.sketch[i], careful.mask_sketch[i]);
  }
  careful.totals = totals;
}

// One thread's sums. Class signs are applied when they leave the thread.
template <typename Format>
struct Accumulator {
  using Bits = typename Format::Bits;
  using Value = typename Format::Value;

  Careful& careful;
  bool is_careful = false;
  std::uint64_t hash = 0;
  float largest = 0;
  float recent_squares = 0;
  float recent[kChunk] = {};
  double squares = 0;

  // Decodes a chunk, and returns its hash.
  __device__ __forceinline__ static std::uint64_t decode(const Chunk<Bits>& chunk,
                                                         std::uint64_t index, int count,
                                                         Value (&values)[kChunk]) {
    std::uint64_t products = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      values[i] = i < count ? Format::decode(chunk.bits[i], i) : Value{};
      products += word(values[i]) * multiplier(i);
    }
    return chunk_hash(products, index);
  }

  __device__ __forceinline__ void add(const Chunk<Bits>& chunk, std::uint64_t index, int count) {
    Value values[kChunk];
    hash += decode(chunk, index, count, values);
    if constexpr (std::is_same_v<Value, float>) {
      if (add_plain(values, index)) return;
    }
    add_carefully<Format>(careful, !is_careful, chunk, index, count);
    is_careful = true;
  }

  // The hot loop, over aligned chunks `index`, `index + stride`, ... below `end`. It stops at the
  // first that needs care, and returns where. A call in it would spill its registers.
  __device__ __forceinline__ unsigned add_run(const Bits* data, unsigned index, unsigned stride,
                                              unsigned end, double* column) {
    constexpr int kInFlight = sizeof(Bits) <= 2 ? 4 : 2;
    for (int tiles = kInFlight;; tiles += kInFlight) {
      Chunk<Bits> chunks[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const unsigned next = index + i * stride;
        if (next < end) chunks[i] = load_aligned(data + std::uint64_t{next} * kChunk);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, index += stride) {
        if (index >= end) return index;
        Value values[kChunk];
        const std::uint64_t mixed = decode(chunks[i], index, kChunk, values);
        if (!add_plain(values, index)) return index;
        hash += mixed;
      }
      if (tiles % kTilesPerFlush == 0) flush(column);
    }
  }

  // Returns false, having added nothing, for masks, NaNs, infinities and squares out of range.
  __device__ __forceinline__ bool add_plain(const float (&values)[kChunk], std::uint64_t index) {
    constexpr float kLimit = -Format::kMaskLimit < 0x1p50F ? -Format::kMaskLimit : 0x1p50F;
    float sum = 0;
    float peak = 0;
#pragma unroll
    for (const float value : values) {
      sum = fmaf(value, value, sum);
      peak = fmaxf(peak, fabsf(value));
    }
    if (!(sum < kLimit * kLimit) || (peak < 0x1p-50F && peak != 0)) return false;
    recent_squares += sum;
    largest = fmaxf(largest, peak);
    const float sign = __uint_as_float(chunk_sign(index) | __float_as_uint(1.0F));
#pragma unroll
    for (int i = 0; i < kChunk; ++i) recent[i] = fmaf(values[i], sign, recent[i]);
    return true;
  }

  // `column` is this lane's part of its warp's row.
  __device__ __forceinline__ void flush(double* column) {
    squares += recent_squares;
    recent_squares = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      column[i * kRowPitch] += recent[i];
      recent[i] = 0;
    }
  }
};

template <typename T>
__device__ __forceinline__ T warp_sum(T value) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

template <typename T>
__device__ __forceinline__ T warp_max(T value) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2) {
    value = max(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

// Adds a warp's careful sums to its row and its totals. The whole warp calls it.
__device__ __noinline__ void merge_careful(Careful& careful, bool used, int tile_class,
                                           Shared& shared) {
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  if (!used) careful = {};
  const std::uint32_t signs = class_signs(tile_class, lane);
  for (int i = 0; i < kChunk; ++i) {
    shared.rows[warp][i * kRowPitch + lane] += careful.sketch[i];
    const double mask = careful.mask_sketch[i];
    const int bucket = (lane * kChunk + i + rotation(tile_class)) % kBuckets;
    if (mask != 0) atomicAdd(&shared.mask_sketch[bucket], ((signs >> i) & 1U) != 0 ? -mask : mask);
  }
  Totals& totals = shared.totals[warp];
  for (int i = 0; i < Totals::kCounts; ++i) {
    const Counter sum = warp_sum(careful.totals.counts[i]);
    if (lane == 0) totals.counts[i] += sum;
  }
  for (int i = 0; i < Totals::kSquares; ++i) {
    const double sum = warp_sum(careful.totals.squares[i]);
    if (lane == 0) totals.squares[i] += sum;
  }
  const double largest = warp_max(careful.totals.largest);
  if (lane == 0) totals.largest = max(totals.largest, largest);
}

__device__ Counter claim_entry(const Ring& ring) {
  const volatile RingHeader* header = ring.header;
  Counter entry = header->claimed;
  while (entry < header->released + ring.capacity) {
    const Counter seen = atomicCAS(&ring.header->claimed, entry, entry + 1);
    if (seen == entry) return entry;
    entry = seen;
  }
  atomicAdd(&ring.header->lost, 1);
  return kNone;
}

// `Sums` is a row of 8-byte fields. Thread t < 256 looks after bucket t of both sketches, and each
// of the next threads after one field of the totals.
constexpr int kTotalFields = sizeof(Totals) / 8;
constexpr int kSquaresField = Totals::kCounts;
constexpr int kLargestField = kSquaresField + Totals::kSquares;

struct Share {
  double bucket = 0;
  double mask_bucket = 0;
  Counter field = 0;
};

__device__ __forceinline__ Counter* fields(Totals& totals) {
  return reinterpret_cast<Counter*>(&totals);
}

__device__ __forceinline__ Share block_share(Shared& shared) {
  const int field = static_cast<int>(threadIdx.x) - kBuckets;
  Share share;
  if (field < 0) {
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const unsigned position = (threadIdx.x - shared.rotations[warp]) % kBuckets;
      share.bucket += shared.rows[warp][(position % kChunk) * kRowPitch + position / kChunk];
    }
    share.mask_bucket = shared.mask_sketch[threadIdx.x];
  } else if (field < kTotalFields) {
    Counter sum = 0;
    Counter most = 0;  // Doubles that are not negative are ordered like their bits.
    double squares = 0;
#pragma unroll
    for (Totals& totals : shared.totals) {
      const Counter part = fields(totals)[field];
      sum += part;
      most = max(most, part);
      squares += bits_as<double>(part);
    }
    share.field = field < kSquaresField    ? sum
                  : field == kLargestField ? most
                                           : bits_as<Counter>(squares);
  }
  return share;
}

__device__ __forceinline__ void deposit(const Share& share, Sums& sums) {
  const int field = static_cast<int>(threadIdx.x) - kBuckets;
  if (share.bucket != 0) atomicAdd(&sums.sketch[threadIdx.x], share.bucket);
  if (share.mask_bucket != 0) atomicAdd(&sums.mask_sketch[threadIdx.x], share.mask_bucket);
  if (share.field == 0) return;
  Counter* total = fields(sums.totals) + field;
  if (field < kSquaresField) {
    atomicAdd(total, share.field);
  } else if (field == kLargestField) {
    atomicMax(total, share.field);
  } else {
    atomicAdd(reinterpret_cast<double*>(total), bits_as<double>(share.field));
  }
}

__device__ __forceinline__ Share withdraw(Sums& sums) {
  const int field = static_cast<int>(threadIdx.x) - kBuckets;
  Share share;
  if (field < 0) {
    share.bucket = __ldcg(&sums.sketch[threadIdx.x]);
    share.mask_bucket = __ldcg(&sums.mask_sketch[threadIdx.x]);
    sums.sketch[threadIdx.x] = 0;
    sums.mask_sketch[threadIdx.x] = 0;
  } else if (field < kTotalFields) {
    share.field = __ldcg(fields(sums.totals) + field);
    fields(sums.totals)[field] = 0;
  }
  return share;
}

// Joins the blocks' sums; the block that finishes last writes the entry and commits it.
__device__ __forceinline__ void publish(Shared& shared, const Launch& launch) {
  Scratch& scratch = *launch.scratch;
  Share share = block_share(shared);
  Counter number = shared.entry;
  if (gridDim.x > 1) {
    deposit(share, scratch.sums);
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      shared.last = atomicAdd(&scratch.finished, 1) == gridDim.x - 1;
      __threadfence();
    }
    __syncthreads();
    if (!shared.last) return;
    share = withdraw(scratch.sums);
    number = __ldcg(&scratch.entry);
    if (threadIdx.x == 0) scratch.finished = 0;
  }
  if (number == kNone) return;

  const Counter place = number % launch.ring.capacity;
  RingEntry& entry = launch.ring.entries[place];
  const int field = static_cast<int>(threadIdx.x) - kBuckets;
  if (field < 0) {
    entry.sums.sketch[threadIdx.x] = share.bucket;
    entry.sums.mask_sketch[threadIdx.x] = share.mask_bucket;
  } else if (field < kTotalFields) {
    fields(entry.sums.totals)[field] = share.field;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    *static_cast<volatile Counter*>(launch.ring.commits + place) = number + 1;
  }
}

// Claims the entry and labels it. It runs first, so that its latency hides behind the reading.
__device__ __forceinline__ Counter open_entry(const Launch& launch) {
  Scratch& scratch = *launch.scratch;
  const Counter launches = ++scratch.launches;
  const Counter number = claim_entry(launch.ring);
  scratch.entry = number;
  if (number == kNone) return number;
  RingEntry& entry = launch.ring.entries[number % launch.ring.capacity];
  entry.ticket = launch.ticket;
  entry.launch = launches;
  entry.slot = launch.slots > 0 ? scratch.slot : 0;
  entry.kept = launch.slots > 0 ? scratch.kept : 0;
  entry.skipped = launch.unless != nullptr && *launch.unless != 0 ? 1 : 0;
  return number;
}

// Warp w takes tiles w, w + warps, ... of a grid whose first `warps` warps work. `warps` is a
// multiple of kClasses unless there is one for each tile, so a warp stays in one class.
template <typename Format>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    fingerprint_kernel(const __grid_constant__ Layout layout, const __grid_constant__ Launch launch,
                       unsigned warps) {
  using Bits = typename Format::Bits;
  __shared__ Shared shared;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const unsigned first_tile = blockIdx.x * kWarps + warp;
  const auto tile_class = static_cast<int>(first_tile % kClasses);
  double* column = &shared.rows[warp][lane];

#pragma unroll
  for (int i = 0; i < kChunk; ++i) column[i * kRowPitch] = 0;
  if (threadIdx.x < kBuckets) shared.mask_sketch[threadIdx.x] = 0;
  if (lane < kTotalFields) fields(shared.totals[warp])[lane] = 0;
  if (lane == 0) shared.rotations[warp] = rotation(tile_class);
  __syncthreads();
  // The grid's last warp never has a tile.
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == kThreads - 1) shared.entry = open_entry(launch);

  Careful careful;
  Accumulator<Format> sums{careful};
  if (first_tile < warps) {
    const std::uint64_t stride = std::uint64_t{warps} * kChunksPerTile;
    const std::uint64_t whole = layout.count / kChunk;
    const auto* data = static_cast<const Bits*>(layout.data);
    std::uint64_t index = std::uint64_t{first_tile} * kChunksPerTile + lane;
    if constexpr (std::is_same_v<typename Format::Value, float>) {
      if (layout.dense() && is_aligned(data) && whole < INT32_MAX) {
        index = sums.add_run(data, index, stride, whole, column);
      }
    }
    for (int tiles = 1; index * kChunk < layout.count; index += stride, ++tiles) {
      const int count = index < whole ? kChunk : static_cast<int>(layout.count % kChunk);
      sums.add(load_any<Bits>(layout, index * kChunk, count), index, count);
      if (tiles % kTilesPerFlush == 0) sums.flush(column);
    }
    sums.flush(column);

    const Counter hash = warp_sum<Counter>(sums.hash);
    const double squares = warp_sum(sums.squares);
    const float largest = warp_max(sums.largest);
    if (lane == 0) {
      shared.totals[warp].counts[Totals::kHash] = hash;
      shared.totals[warp].squares[Totals::kMedium] = squares;
      shared.totals[warp].largest = largest;
    }
    if (__any_sync(kAllLanes, sums.is_careful)) {
      merge_careful(careful, sums.is_careful, tile_class, shared);
    }
    const std::uint32_t signs = class_signs(tile_class, lane);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (((signs >> i) & 1U) != 0) column[i * kRowPitch] = -column[i * kRowPitch];
    }
  }
  __syncthreads();
  publish(shared, launch);
}

}  // namespace

void launch_fingerprint(const View& view, const Launch& launch, int multiprocessors,
                        cudaStream_t stream) {
  const Layout layout = scalar_layout(view);
  const std::uint64_t tiles = (layout.count + kBuckets - 1) / kBuckets;
  const int resident = multiprocessors * kBlocksPerMultiprocessor * kWarps - 1;
  const std::uint64_t most = std::max(1, resident / kClasses) * kClasses;
  const auto warps = static_cast<unsigned>(std::min(tiles, most));
  const unsigned blocks = warps / kWarps + 1;
  with_format(view.dtype, [&]<typename Format>(Format) {
    fingerprint_kernel<Format><<<blocks, kThreads, 0, stream>>>(layout, launch, warps);
  });
  check(cudaGetLastError(), "launch the fingerprint kernel");
}

}  // namespace gradaudit::cuda
