// Follows the storages on a tape, to tell when a graph uses one that was freed.
#pragma once

#include <c10/core/StorageImpl.h>

#include <cstdint>
#include <map>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "hooks/tensors.h"

namespace gradaudit {

// Memory from outside a graph that the graph uses.
struct Loan {
  StorageId storage = kNoStorage;
  std::uintptr_t address = 0;
  int op = 0;  // The first to use it.
};

// How many tensors on each storage are held by the replay backend, and not by the program.
using HeldTensors = std::unordered_map<StorageId, std::size_t>;

class Storages {
 public:
  // No other storage will get this id, though the memory may be freed.
  StorageId pin(const at::Tensor& tensor);

  // For the ops of captures.
  void note_made(const at::Tensor& tensor) { of_graphs_.insert(pin(tensor)); }
  void note_used(const at::Tensor& tensor, int graph, int op);

  // FSDP gives a storage its memory within the step, and takes it away again.
  void forget_emptied(int graph);

  [[nodiscard]] bool is_of_a_graph(StorageId storage) const { return of_graphs_.contains(storage); }

  // Whether the program itself still has a tensor on it.
  [[nodiscard]] bool is_in_use(StorageId storage, const HeldTensors& held) const;

  // The loans whose memory has gone since the last call.
  std::vector<Loan> take_freed(int graph, const HeldTensors& held);

 private:
  [[nodiscard]] bool is_alive_at(StorageId storage, std::uintptr_t address) const;

  std::unordered_map<StorageId, c10::weak_intrusive_ptr<c10::StorageImpl>> pinned_;
  std::unordered_set<StorageId> of_graphs_;
  std::map<int, std::unordered_set<StorageId>> borrowed_;  // By graph,
  std::map<int, std::vector<Loan>> loans_;                 // and in the order of first use.
};

}  // namespace gradaudit
