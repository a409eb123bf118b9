#include "src/site.h"

namespace gradaudit {
namespace {

// The length of the UTF-8 character that starts at `at`.
std::size_t character_length(std::string_view text, std::size_t at) {
  std::size_t end = at + 1;
  while (end < text.size() && (static_cast<unsigned char>(text[end]) & 0xC0U) == 0x80U) ++end;
  return end - at;
}

// fnmatch would take the brackets in `attn[0]` for a character class.
bool matches(std::string_view glob, std::string_view text) {
  std::size_t in_glob = 0;
  std::size_t in_text = 0;
  std::size_t after_star = 0;  // 0 until a star has been met.
  std::size_t star_end = 0;    // Where the text that the last star takes ends.
  while (in_text < text.size()) {
    const bool more = in_glob < glob.size();
    if (more && glob[in_glob] == '*') {
      after_star = ++in_glob;
      star_end = in_text;
    } else if (more && (glob[in_glob] == '?' || glob[in_glob] == text[in_text])) {
      in_text += glob[in_glob++] == '?' ? character_length(text, in_text) : 1;
    } else if (after_star > 0) {
      in_glob = after_star;
      star_end += character_length(text, star_end);
      in_text = star_end;
    } else {
      return false;
    }
  }
  return glob.find_first_not_of('*', in_glob) == std::string_view::npos;
}

}  // namespace

std::string describe(const Site& site) {
  return site.name + " (" + std::string(name_of(site.kind)) + ")";
}

bool covers(std::string_view glob, std::string_view name) {
  for (std::size_t cut = name.find_first_of("[:"); cut != std::string_view::npos;
       cut = name.find_first_of("[:", cut + 1)) {
    if (matches(glob, name.substr(0, cut))) return true;
  }
  return matches(glob, name);
}

}  // namespace gradaudit
