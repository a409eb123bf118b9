// Files that are written whole or not at all, and JSON that may come from anywhere.
#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "src/store/error.h"

namespace gradaudit::store {

// Once this returns, the file survives a crash. Until then, its name does not exist.
void write_file(const std::filesystem::path& path, std::string_view bytes);

std::string read_file(const std::filesystem::path& path, std::uintmax_t most_bytes);

// As zlib computes it.
std::uint32_t crc32(std::string_view bytes, std::uint32_t so_far = 0);

// Refuses nesting that would overflow the stack.
nlohmann::json parse_json(std::string_view text);

}  // namespace gradaudit::store
