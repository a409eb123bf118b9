// An optimizer has other settings than the reference's.
#include <algorithm>
#include <array>
#include <cmath>
#include <sstream>

#include "checks/causes/causes.h"
#include "src/text.h"

namespace gradaudit::causes {
namespace {

using Settings = std::map<std::string, std::string>;

// They mean the same in every optimizer, however it is implemented.
constexpr auto kCommonSettings =
    std::to_array<std::string_view>({"lr", "weight_decay", "momentum", "betas", "eps"});

std::vector<double> numbers_in(std::string text) {
  std::ranges::replace_if(text, [](char c) { return c == '(' || c == ','; }, ' ');
  std::istringstream in(text);
  std::vector<double> numbers;
  for (double number = 0; in >> number;) numbers.push_back(number);
  return numbers;
}

bool is_near(const std::string& one, const std::string& other, double share) {
  const std::vector<double> numbers = numbers_in(one);
  const auto near = [share](double a, double b) {
    return std::fabs(a - b) <= share * std::fabs(b);
  };
  return one == other || (!numbers.empty() && std::ranges::equal(numbers, numbers_in(other), near));
}

// "lr", of "lr of group 1".
std::string_view key_of(std::string_view name) {
  return name.substr(0, name.find(' '));
}

// Whether no group of `others` comes near this value, though some have the setting.
bool is_unlike(const Settings::value_type& setting, const Settings& others) {
  constexpr double kScheduleRounding = 1e-4;
  const std::string_view key = key_of(setting.first);
  bool any = false;
  for (const auto& [name, value] : others) {
    if (key_of(name) != key) continue;
    if (is_near(value, setting.second, kScheduleRounding)) return false;
    any = true;
  }
  return any && std::ranges::count(kCommonSettings, key) > 0;
}

Diagnosis name_setting(const std::string& name, const std::string& got, const std::string& expected,
                       const Update& update) {
  return {.cause = Cause::WrongUpdate,
          .source = update.source,
          .message =
              concat("the optimizer has ", name, "=", got, ", and ", expected, " in the reference"),
          .fix = "look at the optimizer's settings and its schedule",
          .evidence = {{"argument", name}, {"eager", expected}}};
}

// The value of that setting, or else of its key in the first group that has it.
std::string value_in(const Settings& settings, const std::string& name) {
  const auto found = settings.find(name);
  return (found != settings.end() ? found : settings.lower_bound(std::string(key_of(name))))
      ->second;
}

}  // namespace

MaybeDiagnosis other_setting(const Step& reference, const Step& candidate) {
  if (!reference.update || !candidate.update) return {};
  // One run may hold in a float32 tensor what the other has as a Python number.
  const double rounding = info(DType::Float32).eps;
  for (const auto& [name, got] : candidate.update->settings) {
    const auto expected = reference.update->settings.find(name);
    if (expected == reference.update->settings.end() || is_near(got, expected->second, rounding))
      continue;
    Diagnosis diagnosis = name_setting(name, got, expected->second, *candidate.update);
    if (!candidate.update->replayed) return diagnosis;
    diagnosis.cause = Cause::FrozenScalar;
    diagnosis.certain = true;
    diagnosis.message = concat("the optimizer replays ", name, "=", got, "; the reference now has ",
                               expected->second);
    diagnosis.fix = kFrozenRateFix;
    diagnosis.evidence["replayed"] = got;
    return diagnosis;
  }
  return {};
}

MaybeDiagnosis unlike_setting(const Step& reference, const Step& candidate) {
  if (!reference.update || !candidate.update || candidate.update->replayed) return {};
  const Settings& expected = reference.update->settings;
  const Settings& got = candidate.update->settings;
  for (const auto& setting : got) {
    if (!is_unlike(setting, expected)) continue;
    const auto& [name, value] = setting;
    return name_setting(name, value, value_in(expected, name), *candidate.update);
  }
  for (const auto& setting : expected) {
    if (!is_unlike(setting, got)) continue;
    const auto& [name, value] = setting;
    return name_setting(name, value_in(got, name), value, *candidate.update);
  }
  return {};
}

}  // namespace gradaudit::causes
