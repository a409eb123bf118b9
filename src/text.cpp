#include "src/text.h"

#include <algorithm>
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
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    // In UTF-8, the controls U+0080 to U+009F are 0xC2 and their own number.
    const bool wide_control =
        byte == 0xC2 && i + 1 < text.size() && static_cast<unsigned char>(text[i + 1]) < 0xA0;
    if (byte < 0x20 || byte == 0x7F || wide_control) {
      const unsigned code = wide_control ? static_cast<unsigned char>(text[++i]) : byte;
      shown += concat("\\x", std::hex, std::setw(2), std::setfill('0'), code);
    } else {
      shown += text[i];
    }
  }
  return shown;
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
