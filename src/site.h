// A site is a name and a kind.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <string>
#include <string_view>

namespace gradaudit {

enum class Kind : std::uint8_t {
  Input,
  Value,
  Grad,
  ParamGrad,
  AccumulatedGrad,
  FinalGrad,
  State,
  InputGrad,  // What a module's backward gives to its input. Only local judging has it probed.
  // `.grad` at the end of a step: the final_grad of a parameter without an optimizer, and all that
  // a bare run sees of gradients. Users know it as final_grad.
  SurvivingGrad,
};

// The kinds that users name, in the order of the enum.
inline constexpr auto kKindNames =
    std::to_array<std::string_view>({"input", "value", "grad", "param_grad", "accumulated_grad",
                                     "final_grad", "state", "input_grad"});

inline Kind public_kind(Kind kind) {
  return kind == Kind::SurvivingGrad ? Kind::FinalGrad : kind;
}

inline std::string_view name_of(Kind kind) {
  return kKindNames.at(static_cast<std::size_t>(public_kind(kind)));
}

inline bool is_forward(Kind kind) {
  return kind == Kind::Input || kind == Kind::Value;
}

inline bool is_gradient(Kind kind) {
  return !is_forward(kind) && kind != Kind::State;
}

inline bool is_of_activation(Kind kind) {
  return is_forward(kind) || kind == Kind::Grad || kind == Kind::InputGrad;
}

inline bool is_parameter_gradient(Kind kind) {
  return kind == Kind::ParamGrad || kind == Kind::AccumulatedGrad ||
         public_kind(kind) == Kind::FinalGrad;
}

struct Site {
  std::string name;
  Kind kind = Kind::Value;

  auto operator<=>(const Site&) const = default;
};

struct SiteHash {
  std::size_t operator()(const Site& site) const {
    return std::hash<std::string>()(site.name) + static_cast<std::size_t>(site.kind);
  }
};

// "attn" for "attn[0]"
inline std::string_view base_name(const Site& site) {
  return std::string_view(site.name).substr(0, site.name.find('['));
}

// "fc1.weight (state)"
std::string describe(const Site& site);

// Whether the glob matches `name`, or the part of it before a `[` or `:`. Only `*` and `?` are
// special.
bool covers(std::string_view glob, std::string_view name);

}  // namespace gradaudit
