#include "src/text.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <iomanip>
#include <numeric>

namespace gradaudit {
namespace {

// Insertions, deletions, replacements and swaps of neighbours.
std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> older(to.size() + 1);
  std::vector<std::size_t> old(to.size() + 1);
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (std::size_t i = 1; i <= from.size(); ++i) {
    older.swap(old);
    old.swap(row);
    row[0] = i;
    for (std::size_t j = 1; j <= to.size(); ++j) {
      const std::size_t replace = old[j - 1] + (from[i - 1] == to[j - 1] ? 0 : 1);
      row[j] = std::min({old[j] + 1, row[j - 1] + 1, replace});
      if (i > 1 && j > 1 && from[i - 1] == to[j - 2] && from[i - 2] == to[j - 1]) {
        row[j] = std::min(row[j], older[j - 2] + 1);
      }
    }
  }
  return row.back();
}

// Its code and its length in bytes; the first byte and 0 if the text does not start with UTF-8.
std::pair<unsigned, std::size_t> first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length == 0) return {lead, 1};
  if (length == 1 || length > 4 || length > text.size()) return {lead, 0};
  unsigned code = lead & (0x7FU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((static_cast<unsigned char>(next) & 0xC0U) != 0x80U) return {lead, 0};
    code = code << 6U | (static_cast<unsigned char>(next) & 0x3FU);
  }
  constexpr std::array<unsigned, 3> kSmallest{0x80, 0x800, 0x10000};
  const bool is_surrogate = code >= 0xD800 && code < 0xE000;
  if (code < kSmallest.at(length - 2) || is_surrogate || code > 0x10FFFF) return {lead, 0};
  return {code, length};
}

}  // namespace

std::string list_some(const std::vector<std::string>& items, std::size_t most) {
  if (items.size() <= most) return join(items, ", ");
  return concat(join(std::span(items).first(most), ", "), " and ", items.size() - most, " more");
}

std::string counted(std::uint64_t count, std::string_view noun) {
  return concat(count, " ", noun, count == 1 ? "" : "s");
}

std::string scientific(double value) {
  return concat(std::scientific, std::setprecision(1), value);
}

std::string percent(double share) {
  const int decimals = std::max(1 - static_cast<int>(std::floor(std::log10(100 * share))), 0);
  const double unit = std::pow(10, -decimals);
  std::string text =
      concat(std::fixed, std::setprecision(decimals), std::ceil(100 * share / unit - 1e-9) * unit);
  if (decimals > 0) text.erase(text.find_last_not_of('0') + 1);
  if (text.ends_with('.')) text.pop_back();
  return text + "%";
}

std::string decimal(double value) {
  if (std::isnan(value)) return "nan";
  std::array<char, 32> digits{};
  char* end =
      std::to_chars(digits.begin(), digits.end(), value, std::chars_format::general, 15).ptr;
  const std::string text(digits.data(), end);
  return text.find_first_of(".ei") == std::string::npos ? text + ".0" : text;
}

std::string bracketed(std::span<const std::int64_t> numbers) {
  return "[" + join(numbers, ", ") + "]";
}

std::string in_quotes(std::string_view text) {
  return "\"" + printable(text) + "\"";
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return lower;
}

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const auto [code, length] = first_character(text);
    const bool is_control = code < 0x20 || (code >= 0x7F && code < 0xA0);
    // Line separators, and the marks that reorder what follows them.
    const bool steers = (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069) ||
                        code == 0xFFFE || code == 0xFFFF;
    if (length == 0 || is_control) {
      shown += concat("\\x", std::hex, std::setw(2), std::setfill('0'), code);
    } else if (steers) {
      shown += concat("\\u", std::hex, code);
    } else {
      shown += text.substr(0, length);
    }
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return shown;
}

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    const std::size_t length = first_character(text).second;
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

std::optional<std::string> nearest(std::string_view word, const std::vector<std::string>& words) {
  const std::string lower = lower_case(word);
  std::optional<std::string> best;
  std::size_t fewest = std::max<std::size_t>(2, word.size() / 2) + 1;
  for (const std::string& other : words) {
    if (word.size() > other.size() + fewest) continue;
    const std::size_t edits = edit_distance(lower, lower_case(other));
    if (edits < fewest) {
      fewest = edits;
      best = other;
    }
  }
  return best;
}

}  // namespace gradaudit
