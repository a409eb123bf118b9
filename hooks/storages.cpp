#include "hooks/storages.h"

#include <ATen/core/Tensor.h>

namespace gradaudit {
namespace {

std::uintptr_t address_of(const c10::StorageImpl& storage) {
  return reinterpret_cast<std::uintptr_t>(storage.data());
}

}  // namespace

StorageId Storages::pin(const at::Tensor& tensor) {
  const StorageId id = storage_id(tensor);
  if (id != kNoStorage && !pinned_.contains(id)) {
    pinned_.emplace(id, tensor.unsafeGetTensorImpl()->unsafe_storage().getWeakStorageImpl());
  }
  return id;
}

void Storages::note_used(const at::Tensor& tensor, int graph, int op) {
  const StorageId id = pin(tensor);
  if (id == kNoStorage || of_graphs_.contains(id)) return;
  if (tensor.numel() == 0 || tensor._is_zerotensor() || why_unreadable(tensor)) return;
  // Memory that is not resizable is someone else's.
  const c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  if (storage.resizable() && borrowed_[graph].insert(id).second) {
    loans_[graph].push_back({id, address_of(storage), op});
  }
}

bool Storages::is_alive_at(StorageId storage, std::uintptr_t address) const {
  const auto alive = pinned_.at(storage).lock();
  return alive && address_of(*alive) == address;
}

void Storages::forget_emptied(int graph) {
  std::erase_if(loans_[graph], [this](const Loan& loan) { return is_alive_at(loan.storage, 0); });
}

bool Storages::is_in_use(StorageId storage, const HeldTensors& held) const {
  // The backend holds the storage's Python object too.
  const auto ours = held.find(storage);
  return pinned_.at(storage).use_count() > (ours == held.end() ? 0 : ours->second + 1);
}

std::vector<Loan> Storages::take_freed(int graph, const HeldTensors& held) {
  std::vector<Loan> freed;
  std::erase_if(loans_[graph], [&](const Loan& loan) {
    const bool is_freed =
        !is_in_use(loan.storage, held) || !is_alive_at(loan.storage, loan.address);
    if (is_freed) freed.push_back(loan);
    return is_freed;
  });
  return freed;
}

}  // namespace gradaudit
