#include "src/store/files.h"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <fstream>
#include <memory>
#include <system_error>

#include "src/text.h"

namespace gradaudit::store {
namespace {

namespace fs = std::filesystem;

constexpr int kDeepestJson = 32;

struct Closer {
  void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
};

constexpr auto kCrcTable = [] {
  std::array<std::uint32_t, 256> table{};
  for (std::uint32_t byte = 0; byte < table.size(); ++byte) {
    std::uint32_t rest = byte;
    for (int bit = 0; bit < 8; ++bit) rest = (rest >> 1U) ^ ((rest & 1U) != 0 ? 0xEDB88320U : 0);
    table[byte] = rest;
  }
  return table;
}();

}  // namespace

void write_file(const fs::path& path, std::string_view bytes) {
  const fs::path draft = path.parent_path() / ("." + path.filename().string());
  const std::unique_ptr<std::FILE, Closer> file(std::fopen(draft.c_str(), "wbe"));
  if (file && std::fwrite(bytes.data(), 1, bytes.size(), file.get()) == bytes.size() &&
      std::fflush(file.get()) == 0 && fsync(fileno(file.get())) == 0 &&
      std::rename(draft.c_str(), path.c_str()) == 0) {
    return;
  }
  const std::string reason = std::generic_category().message(errno);
  std::error_code ignored;
  fs::remove(draft, ignored);
  throw TraceError(concat(printable(path.string()), ": cannot write it: ", reason));
}

std::string read_file(const fs::path& path, std::uintmax_t most_bytes) {
  std::error_code error;
  const std::uintmax_t size = fs::file_size(path, error);
  if (error) throw TraceError("cannot read it: " + error.message());
  if (size > most_bytes) {
    throw TraceError(concat("it is larger than the limit of ", most_bytes >> 20U, " MiB"));
  }
  std::string bytes(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes))) {
    throw TraceError("cannot read it: " + std::generic_category().message(errno));
  }
  return bytes;
}

std::uint32_t crc32(std::string_view bytes, std::uint32_t so_far) {
  std::uint32_t crc = ~so_far;
  for (const char byte : bytes) {
    crc = kCrcTable[(crc ^ static_cast<unsigned char>(byte)) & 0xFFU] ^ (crc >> 8U);
  }
  return ~crc;
}

nlohmann::json parse_json(std::string_view text) {
  std::int64_t depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '"') in_string = !in_string;
    if (letter == '\\') ++i;
    if (in_string) continue;
    if (letter == ']' || letter == '}') --depth;
    if ((letter == '[' || letter == '{') && ++depth > kDeepestJson) {
      throw TraceError(concat("it is corrupt: its JSON nests more than ", kDeepestJson, " deep"));
    }
  }
  nlohmann::json json = nlohmann::json::parse(text, nullptr, false);
  if (json.is_discarded()) throw TraceError("it is truncated or corrupt: its JSON is not valid");
  return json;
}

}  // namespace gradaudit::store
