// Chooses the fingerprint kernel's walk and grid.
#include <algorithm>
#include <array>

#include "src/cuda/check.h"
#include "src/cuda/kernel.cuh"

namespace gradaudit::cuda {
namespace {

constexpr std::uint64_t divide_up(std::uint64_t count, std::uint64_t size) {
  return (count + size - 1) / size;
}

// How many tiles a warp should take, in a launch that reads this many.
std::uint64_t depth_for(std::uint64_t tiles, DType dtype, int multiprocessors) {
  const std::uint64_t wave = std::max(1, multiprocessors * kWarps / kClasses) * kClasses;
  // Each block adds a whole sketch to the entry, so a second on each multiprocessor must earn that.
  if (tiles <= 4 * wave) return std::max<std::uint64_t>(divide_up(tiles, wave), 1);
  const std::uint64_t full = wave * kBlocksPerMultiprocessor;
  // Short scalars leave floats more digits for their sums.
  const int most = info(dtype).size <= 2 ? 2 * kMostChunks : kMostChunks;
  return divide_up(tiles, full * divide_up(tiles, full * most));
}

std::uint64_t tiles_of(const Target& target) {
  return divide_up(target.layout.count, kBuckets);
}

void share_by_tiles(std::span<const Target> targets, int multiprocessors, Share* shares) {
  std::uint64_t all = 0;
  for (const Target& target : targets) all += tiles_of(target);
  const std::uint64_t depth = depth_for(all, targets[0].dtype, multiprocessors);
  unsigned blocks = 0;
  for (const Target& target : targets) {
    const std::uint64_t tiles = tiles_of(target);
    const std::uint64_t warps = std::min(tiles, divide_up(tiles, kClasses * depth) * kClasses);
    blocks += divide_up(warps, kWarps);
    *shares++ = {target.ticket, blocks, static_cast<unsigned>(warps),
                 static_cast<unsigned>(warps > 0 ? divide_up(tiles, warps) : 0)};
  }
}

template <typename Format, typename Chunks, int kMost>
VectorWork<Format, Chunks, kMost> vector_work(std::span<const Target> targets,
                                              int multiprocessors) {
  VectorWork<Format, Chunks, kMost> work{static_cast<int>(targets.size())};
  share_by_tiles(targets, multiprocessors, work.shares);
  for (int i = 0; i < work.count; ++i) work.tensors[i] = Chunks::of(targets[i].layout);
  return work;
}

template <typename Format, int kRows>
CrosswiseWork<Format, kRows> crosswise_work(const Target& target) {
  const Layout& layout = target.layout;
  const auto groups = static_cast<unsigned>(divide_up(layout.sizes[1], 32 * kRows));
  const auto laps = static_cast<unsigned>(divide_up(layout.sizes[0], kResidues * kChunk));
  const auto all_groups =
      static_cast<unsigned>(layout.dims == 3 ? layout.sizes[2] * groups : groups);
  const std::uint64_t stops = all_groups * divide_up(layout.sizes[0], kChunk);
  // Half as many as may be, since they do not fall evenly.
  const std::uint64_t stretches = divide_up(stops, kResidues * kMostChunks / 2);
  const auto warps = static_cast<unsigned>(stretches * kResidues);
  return {{{target.ticket, warps / kWarps, warps}},
          {layout, groups, laps, Divisor(groups), Divisor(laps), all_groups * laps,
           static_cast<unsigned>(divide_up(all_groups * laps, stretches))}};
}

// Only the types that models train in have kernels for special layouts, which are slow to compile.
template <typename Format>
constexpr bool kIsCommon =
    std::is_same_v<Format, format::Native<float>> || std::is_same_v<Format, format::BFloat16> ||
    std::is_same_v<Format, format::Float16>;

bool is_dense(const Target& target) {
  const Layout& layout = target.layout;
  return with_format(target.dtype, [&layout]<typename Format>(Format) {
    return kIsCommon<Format> && Dense::suit<typename Format::Bits>(layout);
  });
}

// A small tensor is quicker by tiles: a crosswise grid has a warp for each residue.
bool suits_crosswise(const Layout& layout) {
  if (layout.dims < 2 || layout.dims > 3 || layout.strides[1] != 1) return false;
  const bool has_few_broken_chunks = layout.sizes[0] % kChunk == 0 || layout.sizes[0] >= 256;
  const bool has_whole_planes = layout.dims == 2 || layout.sizes[0] * layout.sizes[1] % kChunk == 0;
  return layout.sizes[0] >= 32 && layout.sizes[1] >= 16 && layout.strides[0] > 1 &&
         has_whole_planes && has_few_broken_chunks && layout.count >= (1U << 21U) &&
         std::max(reach(layout), layout.count) < INT32_MAX;
}

bool has_paired_rows(const Layout& layout) {
  return reinterpret_cast<std::uintptr_t>(layout.data) % 4 == 0 && layout.sizes[0] % kChunk == 0 &&
         layout.sizes[1] >= 48 &&
         (layout.sizes[1] | layout.strides[0] | layout.strides[2]) % 2 == 0;
}

// Calls `use` with the description of the kernel that reads the targets.
template <typename Visit>
void with_kernel(std::span<const Target> targets, Launch launch, int multiprocessors, Visit use) {
  with_format(targets[0].dtype, [&]<typename Format>(Format) {
    const auto use_work = [&]<typename Work>(Work work) {
      static_assert(sizeof launch + sizeof work <= 4096);
      std::array<void*, 2> arguments{&launch, &work};
      use(cudaKernelNodeParams{.func = reinterpret_cast<void*>(fingerprint_kernel<Format, Work>),
                               .gridDim = work.shares[work.count - 1].end_block + 1,
                               .blockDim = kThreads,
                               .kernelParams = arguments.data()});
    };
    if constexpr (kIsCommon<Format>) {
      if (targets.size() > 1) {
        return use_work(vector_work<Format, Dense, kMostTargets>(targets, multiprocessors));
      }
      if (is_dense(targets[0]))
        return use_work(vector_work<Format, Dense, 1>(targets, multiprocessors));
      if (InRuns::suit<typename Format::Bits>(targets[0].layout)) {
        return use_work(vector_work<Format, InRuns, 1>(targets, multiprocessors));
      }
      if (suits_crosswise(targets[0].layout)) {
        if constexpr (sizeof(typename Format::Bits) == 2) {
          if (has_paired_rows(targets[0].layout))
            return use_work(crosswise_work<Format, 2>(targets[0]));
        }
        return use_work(crosswise_work<Format, 1>(targets[0]));
      }
    }
    StridedWork<Format> work{.layout = targets[0].layout};
    share_by_tiles(targets, multiprocessors, work.shares);
    use_work(work);
  });
}

}  // namespace

bool can_share_kernel(const Target& first, const Target& second) {
  return first.dtype == second.dtype && is_dense(first) && is_dense(second);
}

void launch_fingerprints(std::span<const Target> targets, const Launch& launch, int multiprocessors,
                         cudaStream_t stream) {
  with_kernel(targets, launch, multiprocessors, [stream](const cudaKernelNodeParams& kernel) {
    check(cudaLaunchKernel(kernel.func, kernel.gridDim, kernel.blockDim, kernel.kernelParams, 0,
                           stream),
          "launch the fingerprint kernel");
  });
}

void retarget(cudaGraphNode_t node, std::span<const Target> targets, const Launch& launch,
              int multiprocessors) {
  with_kernel(targets, launch, multiprocessors, [node](const cudaKernelNodeParams& kernel) {
    check(cudaGraphKernelNodeSetParams(node, &kernel), "add a tensor to a probe's kernel");
  });
}

}  // namespace gradaudit::cuda
