// Small helpers for messages.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace gradaudit {

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return std::move(out).str();
}

template <typename Range>
std::string join(const Range& parts, std::string_view separator) {
  std::string text;
  std::string_view between;
  for (const auto& part : parts) {
    text += concat(between, part);
    between = separator;
  }
  return text;
}

// "a, b, c and 4 more"
std::string list_some(const std::vector<std::string>& items, std::size_t most = 4);

// "1 step", "2 steps"
std::string counted(std::uint64_t count, std::string_view noun);

// "2.1e-02"
std::string scientific(double value);

// "0.45%", "12%", "0.00038%": with two digits, rounded up.
std::string percent(double share);

// "0.01" for 0.1 * 0.1, "2.0", "1e-08": with up to 15 digits.
std::string decimal(double value);

// "[8, 16]"
std::string bracketed(std::span<const std::int64_t> numbers);

std::string in_quotes(std::string_view text);
std::string lower_case(std::string_view text);

// Spells out control characters and bytes that are not UTF-8, so that users' text cannot steer a
// terminal.
std::string printable(std::string_view text);

bool is_utf8(std::string_view text);

// The word that takes the fewest edits to reach, unless even that is no likely slip.
std::optional<std::string> nearest(std::string_view word, const std::vector<std::string>& words);

}  // namespace gradaudit
