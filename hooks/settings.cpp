#include "hooks/settings.h"

#include <ATen/core/functional.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <set>

#include "hooks/call.h"
#include "hooks/tensors.h"
#include "src/text.h"

namespace gradaudit {
namespace {

// A larger constant is known by its fingerprint alone.
constexpr std::int64_t kMostConstants = 64;

// These decide where a result lies, not what it is.
bool is_placement(std::string_view argument) {
  static const std::set<std::string_view> names = {"device",       "layout",     "memory_format",
                                                   "non_blocking", "pin_memory", "generator"};
  return names.contains(argument);
}

bool is_real(const c10::IValue& value) {
  return value.isDouble() || value.isComplexDouble();
}

bool is_plain(const c10::IValue& value) {
  if (!value.isList()) return is_real(value) || value.isInt() || value.isBool() || value.isString();
  return !value.toListRef().empty() && std::ranges::all_of(value.toListRef(), is_plain);
}

std::string text_of(const c10::IValue& value) {
  if (value.isInt()) return std::to_string(value.toInt());
  if (value.isDouble()) return decimal(value.toDouble());
  if (value.isBool()) return value.toBool() ? "True" : "False";
  if (value.isString()) return value.toStringRef();
  if (value.isComplexDouble()) {
    const std::string imaginary = decimal(value.toComplexDouble().imag());
    return concat("(", decimal(value.toComplexDouble().real()),
                  imaginary.starts_with('-') ? "" : "+", imaginary, "j)");
  }
  return concat("[", join(c10::fmap(value.toListRef(), text_of), ", "), "]");
}

Setting setting(const std::string& name, const c10::IValue& value) {
  const auto items = value.isList() ? value.toListRef() : c10::ArrayRef<c10::IValue>(&value, 1);
  if (std::ranges::any_of(items, is_real)) {
    // A foreach op repeats its number for each tensor.
    const bool repeats = std::ranges::count(items, items[0]) == std::ssize(items);
    return {name, text_of(repeats ? items[0] : value), Setting::Type::Real};
  }
  const bool is_whole = std::ranges::all_of(items, &c10::IValue::isInt);
  return {name, text_of(value), is_whole ? Setting::Type::Whole : Setting::Type::Other};
}

std::vector<Setting> settings_of_constant(const at::Tensor& tensor) {
  if (!tensor.is_cpu() || why_unreadable(tensor)) return {};
  if (tensor.numel() == 0 || tensor.numel() > kMostConstants) return {};
  // The replay backend's mode refuses `item`.
  const c10::impl::ExcludeDispatchKeyGuard without_modes(c10::python_ks);
  const at::Tensor flat = tensor.reshape({-1});
  c10::impl::GenericList numbers(c10::AnyType::get());
  for (std::int64_t i = 0; i < flat.numel(); ++i) numbers.emplace_back(flat[i].item());
  return {setting("data", numbers)};
}

}  // namespace

std::vector<Setting> settings_of(const Call& call) {
  if (call.op().is_constant) return settings_of_constant(call.arguments().at(0).toTensor());
  std::vector<Setting> found;
  for (std::size_t i = 0; i < call.arguments().size(); ++i) {
    const std::string& name = call.op().schema.arguments().at(i).name();
    const c10::IValue& value = call.arguments()[i];
    if (is_plain(value) && !is_placement(name)) found.push_back(setting(name, value));
  }
  return found;
}

}  // namespace gradaudit
