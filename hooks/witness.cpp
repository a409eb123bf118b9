#include "hooks/witness.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cmath>

#include "hooks/reading.h"
#include "hooks/tensors.h"

namespace gradaudit {
namespace {

constexpr std::size_t kMostUnread = 4096;

}  // namespace

Witness::Witness(std::function<void()> wait)
    : wait_(std::move(wait)), recorder_(Keep::Fingerprint, true, {2 * kMostUnread, 0, 1}) {}

std::shared_ptr<Sight> Witness::see(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrapped(
      {c10::DispatchKey::Python, c10::DispatchKey::Functionalize});
  if (tensor.key_set().has_any(kWrapped) || why_unreadable(tensor) || is_lazy(tensor) ||
      tensor.numel() == 0) {
    return nullptr;
  }
  if (unread_.size() >= kMostUnread) read();
  read_into(recorder_, tensor, {std::to_string(unread_.size()), Kind::Value}, nullptr);
  return unread_.emplace_back(std::make_shared<Sight>(Sight{count_++}));
}

void Witness::see_again(std::shared_ptr<Sight> first, const at::Tensor& tensor, Label label) {
  if (auto second = see(tensor)) pairs_.push_back({std::move(first), std::move(second), label});
}

std::vector<std::pair<Witness::Label, double>> Witness::take_changed() {
  read();
  std::ranges::stable_sort(pairs_, {}, [](const Pair& pair) { return pair.first->number; });
  std::vector<std::pair<Label, double>> changed;
  for (const auto& [first, second, label] : std::exchange(pairs_, {})) {
    const std::optional<Fingerprint>& before = first->fingerprint;
    const std::optional<Fingerprint>& after = second->fingerprint;
    if (!before || !after || before->hash == after->hash) continue;
    const bool is_alike = before->nonfinite_hash == after->nonfinite_hash;
    changed.emplace_back(label, is_alike ? distance(*before, *after).relative() : INFINITY);
  }
  return changed;
}

void Witness::read() {
  wait_();
  for (Record& record : recorder_.read().records)
    unread_.at(std::stoul(record.site.name))->fingerprint = std::move(record.fingerprint);
  unread_.clear();
}

}  // namespace gradaudit
