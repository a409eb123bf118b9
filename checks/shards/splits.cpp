#include "checks/shards/splits.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <set>
#include <unordered_map>
#include <utility>

#include "checks/shards/join.h"
#include "checks/shards/share.h"
#include "src/text.h"

namespace gradaudit {
namespace {

// A fused weight stacks a gate and an up projection, or queries, keys and values. Each rank then
// has its part of every block.
constexpr int kMostBlocks = 3;

// A rank's start state as the rank itself has it.
using OwnState = std::unordered_map<std::string_view, const Record*>;

OwnState own_state(const Trace& share) {
  OwnState state;
  for (const Record& record : share.start) {
    if (!is_piece(record)) state.emplace(record.site.name, &record);
  }
  return state;
}

const Record* find_in(const OwnState& state, const std::string& name) {
  const auto found = state.find(name);
  return found != state.end() ? found->second : nullptr;
}

bool is_cut(const Record& shard, const OwnState& cuts, std::size_t number) {
  const Record* part = find_in(cuts, concat(shard.site.name, ":part", number));
  return part != nullptr && part->shape == shard.shape &&
         part->fingerprint.hash == shard.fingerprint.hash;
}

// A plain tensor that is shorter on the ranks in one dimension.
struct Sharded {
  std::string name;
  Shape whole;
  std::size_t dim = 0;
  std::vector<const Record*> shards;  // Null on a rank that lacks it.

  [[nodiscard]] Placement part(std::int64_t start, std::int64_t size, int blocks) const {
    Placement placement = Placement::of_whole(whole);
    placement.segments[dim].clear();
    for (int block = 0; block < blocks; ++block)
      placement.segments[dim].push_back({(block * whole[dim] + start) / blocks, size / blocks});
    return placement;
  }

  [[nodiscard]] int blocks_of(const Placement& part) const {
    return static_cast<int>(part.segments[dim].size());
  }

  // Of its middle, as a share of a block.
  [[nodiscard]] double position_of(const Placement& part) const {
    const auto [start, size] = part.segments[dim][0];
    return static_cast<double>((2 * start + size) * blocks_of(part)) /
           static_cast<double>(2 * whole[dim]);
  }

  [[nodiscard]] double share_on(std::size_t rank) const {
    return static_cast<double>(shards[rank]->shape[dim]) / static_cast<double>(whole[dim]);
  }
};

std::optional<Sharded> sharded(const Config& config, const Record& whole,
                               const std::vector<OwnState>& ranks) {
  Sharded tensor{whole.site.name, whole.shape};
  std::set<std::size_t> dims;
  for (const OwnState& rank : ranks) {
    const Record* shard = tensor.shards.emplace_back(find_in(rank, tensor.name));
    if (shard == nullptr) continue;
    if (shard->shape.size() != whole.shape.size()) return std::nullopt;
    for (std::size_t dim = 0; dim < whole.shape.size(); ++dim) {
      if (shard->shape[dim] > whole.shape[dim]) return std::nullopt;
      if (shard->shape[dim] < whole.shape[dim]) dims.insert(dim);
    }
  }
  if (dims.size() != 1) return std::nullopt;
  tensor.dim = *dims.begin();
  const std::optional<int> told = split_dim(config, tensor.name);
  return !told || std::cmp_equal(*told, tensor.dim) ? std::optional(tensor) : std::nullopt;
}

// As torch.chunk and torch.tensor_split cut, and in blocks.
std::vector<Placement> likely_parts(const Sharded& tensor) {
  std::set<std::int64_t> sizes;
  for (const Record* shard : tensor.shards) {
    if (shard != nullptr && shard->shape[tensor.dim] > 0) sizes.insert(shard->shape[tensor.dim]);
  }
  const std::int64_t length = tensor.whole[tensor.dim];
  std::set<Placement> parts;
  for (const std::int64_t size : sizes) {
    for (std::int64_t start = 0; start + size <= length; start += *sizes.rbegin()) {
      for (int blocks = 1; blocks <= kMostBlocks; ++blocks) {
        if (size % blocks == 0 && length % blocks == 0 && start % blocks == 0)
          parts.insert(tensor.part(start, size, blocks));
      }
    }
    for (std::int64_t end = length; end >= size; end -= size)
      parts.insert(tensor.part(end - size, size, 1));
  }
  return {parts.begin(), parts.end()};
}

std::vector<Placement> in_order_of_ranks(const Sharded& tensor) {
  std::vector<Placement> parts;
  std::int64_t start = 0;
  for (const Record* shard : tensor.shards) {
    const std::int64_t size = shard != nullptr ? shard->shape[tensor.dim] : 0;
    parts.push_back(tensor.part(start, size, 1));
    start = (start + size) % tensor.whole[tensor.dim];
  }
  return parts;
}

bool cover(const Sharded& tensor, const std::vector<Placement>& parts) {
  std::int64_t size = 0;
  for (const Placement& part : std::set(parts.begin(), parts.end()))
    size += part.shape()[tensor.dim];
  return size == tensor.whole[tensor.dim];
}

// A tensor that has only one part with a rank's bits.
struct Clue {
  const Sharded* tensor;
  Placement part;
};

std::string_view module_of(std::string_view name) {
  return name.substr(0, name.rfind('.'));
}

// Zeros and ones fit anywhere, and lie where the rank's weight of that module does.
const Placement& likeliest(const Sharded& tensor, std::size_t rank,
                           const std::vector<Placement>& options, const std::vector<Clue>& clues,
                           const Placement& by_order) {
  const auto is_sibling = [&tensor](const Clue& clue) {
    return module_of(clue.tensor->name) == module_of(tensor.name);
  };
  const auto is_as_large = [&](const Clue& clue) {
    return clue.tensor->share_on(rank) == tensor.share_on(rank);
  };
  auto clue = std::ranges::find_if(clues, is_sibling);
  const int blocks = clue != clues.end() ? clue->tensor->blocks_of(clue->part) : 1;
  if (clue == clues.end()) clue = std::ranges::find_if(clues, is_as_large);
  const double position =
      clue != clues.end() ? clue->tensor->position_of(clue->part) : tensor.position_of(by_order);
  return *std::ranges::min_element(options, {}, [&](const Placement& option) {
    return std::pair(tensor.blocks_of(option) != blocks,
                     std::fabs(tensor.position_of(option) - position));
  });
}

std::optional<Stray> unlike_others(const std::vector<Clue>& clues, std::size_t rank) {
  for (const Clue& clue : clues) {
    const Placement due = in_order_of_ranks(*clue.tensor)[rank];
    const double position = clue.tensor->position_of(due);
    const auto is_in_order = [&](const Clue& other) {
      return other.tensor->share_on(rank) == clue.tensor->share_on(rank) &&
             other.tensor->position_of(other.part) == position;
    };
    if (!is_in_order(clue) && std::ranges::any_of(clues, is_in_order))
      return Stray{clue.tensor->name, static_cast<int>(rank), clue.part, due};
  }
  return std::nullopt;
}

Split split_of(const std::vector<Placement>& of_ranks) {
  Split split;
  std::map<Placement, int> known;
  for (const Placement& part : of_ranks) {
    const auto [entry, is_new] = known.try_emplace(part, static_cast<int>(known.size()));
    if (is_new) split.parts.push_back(part);
    split.part_of_rank.push_back(entry->second);
  }
  return split;
}

std::optional<Stray> stray_of(const Trace& candidate, const std::string& name,
                              const std::vector<Placement>& places, const OwnState& of_cuts) {
  for (const Copies& copies : pieces_of(candidate, {name, Kind::State}, std::nullopt)) {
    for (const auto& [rank, piece] : copies) {
      const Record* shard = find_in(own_state(candidate.ranks[rank]), name);
      if (shard == nullptr || !piece->placement) continue;
      std::vector<Placement> held;
      for (std::size_t i = 0; i < places.size(); ++i) {
        if (is_cut(*shard, of_cuts, i)) held.push_back(places[i]);
      }
      if (!held.empty() && std::ranges::count(held, *piece->placement) == 0)
        return Stray{name, rank, held[0], *piece->placement};
    }
  }
  return std::nullopt;
}

}  // namespace

Splits find_splits(const Config& config, const Trace& reference, const Trace& candidate,
                   const Cutter& cut) {
  std::vector<OwnState> ranks;
  std::ranges::transform(candidate.ranks, std::back_inserter(ranks), own_state);
  std::vector<Sharded> tensors;
  Cuts cuts;
  for (const Record& whole : reference.start) {
    // An optimizer's state lies where its parameter does.
    if (!candidate.unreadable.contains(whole.site) ||
        whole.site.name.find(':') != std::string::npos)
      continue;
    if (const auto tensor = sharded(config, whole, ranks))
      cuts[tensor->name] = likely_parts(tensors.emplace_back(*tensor));
  }
  const std::optional<Trace> with_cuts = cuts.empty() ? std::nullopt : cut(cuts);
  if (!with_cuts) return {};
  const OwnState of_cuts = own_state(*with_cuts);
  const auto options_of = [&](const Sharded& tensor, std::size_t rank) {
    std::vector<Placement> options;
    const std::vector<Placement>& parts = cuts.at(tensor.name);
    for (std::size_t i = 0; tensor.shards[rank] != nullptr && i < parts.size(); ++i) {
      if (is_cut(*tensor.shards[rank], of_cuts, i)) options.push_back(parts[i]);
    }
    return options;
  };

  Splits splits;
  std::vector<std::vector<Clue>> clues(ranks.size());
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    for (const Sharded& tensor : tensors) {
      const std::vector<Placement> options = options_of(tensor, rank);
      if (options.size() == 1) clues[rank].push_back({&tensor, options[0]});
    }
    if (!splits.unlike_others) splits.unlike_others = unlike_others(clues[rank], rank);
  }
  for (const Sharded& tensor : tensors) {
    const std::vector<Placement> by_order = in_order_of_ranks(tensor);
    std::vector<Placement> parts = by_order;
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
      const std::vector<Placement> options = options_of(tensor, rank);
      if (!options.empty())
        parts[rank] = likeliest(tensor, rank, options, clues[rank], parts[rank]);
    }
    splits.by_name[tensor.name] = split_of(cover(tensor, parts) ? parts : by_order);
  }
  return splits;
}

std::optional<Stray> find_stray(const Trace& candidate, const std::vector<std::string>& names,
                                const Cutter& cut) {
  Cuts cuts;
  for (const std::string& name : names) {
    for (const Copies& copies : pieces_of(candidate, {name, Kind::State}, std::nullopt)) {
      if (copies[0].record->placement) cuts[name].push_back(*copies[0].record->placement);
    }
    if (cuts[name].size() < 2) return std::nullopt;
  }
  const std::optional<Trace> with_cuts = cut(cuts);
  if (!with_cuts) return std::nullopt;
  const OwnState of_cuts = own_state(*with_cuts);
  std::optional<Stray> first;
  for (const std::string& name : names) {
    const std::optional<Stray> stray = stray_of(candidate, name, cuts.at(name), of_cuts);
    if (!stray) return std::nullopt;
    if (!first) first = stray;
  }
  return first;
}

}  // namespace gradaudit
