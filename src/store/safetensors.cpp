#include "src/store/safetensors.h"

#include <bit>
#include <cstring>

#include "src/json.h"
#include "src/store/files.h"
#include "src/text.h"

namespace gradaudit::store {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors are little-endian");

constexpr std::uint64_t kLargestHeader = 100'000'000;  // The format's own limit.

std::uint64_t row_bytes(const StoredTensor& tensor) {
  return tensor.columns * (tensor.dtype == "U8" ? 1 : 8);
}

}  // namespace

std::string_view TensorFile::bytes_of(std::string_view name, std::string_view dtype,
                                      std::uint64_t columns) const {
  for (const StoredTensor& tensor : tensors) {
    if (tensor.name == name && tensor.dtype == dtype && tensor.columns == columns &&
        tensor.bytes.size() % row_bytes(tensor) == 0) {
      return tensor.bytes;
    }
  }
  throw TraceError(concat("it is corrupt: the tensor ", name, " is missing or has another form"));
}

std::string to_safetensors(const TensorFile& file) {
  nlohmann::json header;
  std::uint32_t checksum = crc32(file.text);
  std::size_t end = 0;
  for (const StoredTensor& tensor : file.tensors) {
    header[tensor.name] = {{"dtype", tensor.dtype},
                           {"shape", {tensor.bytes.size() / row_bytes(tensor), tensor.columns}},
                           {"data_offsets", {end, end + tensor.bytes.size()}}};
    end += tensor.bytes.size();
    checksum = crc32(tensor.bytes, checksum);
  }
  header["__metadata__"] = {{"gradaudit", file.text}, {"crc32", std::to_string(checksum)}};
  std::string text = dump_json(header);
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const std::uint64_t length = text.size();
  if (length > kLargestHeader) throw TraceError("a step has too many records; probe fewer sites");

  std::string bytes(sizeof length, '\0');
  bytes.reserve(sizeof length + length + end);
  std::memcpy(bytes.data(), &length, sizeof length);
  bytes += text;
  for (const StoredTensor& tensor : file.tensors) bytes += tensor.bytes;
  return bytes;
}

TensorFile from_safetensors(std::string_view bytes) {
  std::uint64_t length = 0;
  if (bytes.size() < sizeof length) throw TraceError("it is truncated");
  std::memcpy(&length, bytes.data(), sizeof length);
  bytes.remove_prefix(sizeof length);
  if (length > kLargestHeader) throw TraceError("it is corrupt: its header is too large");
  if (length > bytes.size()) throw TraceError("it is truncated");
  const nlohmann::json header = parse_json(bytes.substr(0, length));
  const std::string_view data = bytes.substr(length);

  const nlohmann::json& metadata = header.at("__metadata__");
  TensorFile file{metadata.at("gradaudit").get<std::string>()};
  std::uint64_t covered = 0;
  for (const auto& [name, entry] : header.items()) {
    if (&entry == &metadata) continue;
    const nlohmann::json& offsets = entry.at("data_offsets");
    const nlohmann::json& shape = entry.at("shape");
    if (!offsets.at(0).is_number_unsigned() || !offsets.at(1).is_number_unsigned() ||
        !shape.at(0).is_number_unsigned() || !shape.at(1).is_number_unsigned() ||
        offsets[0] > offsets[1]) {
      throw TraceError("it is corrupt: a tensor has no valid place");
    }
    const auto [begin, end] = offsets.get<std::pair<std::uint64_t, std::uint64_t>>();
    if (end > data.size() || begin > end) throw TraceError("it is truncated");
    const StoredTensor& tensor = file.tensors.emplace_back(
        StoredTensor{name, entry.at("dtype"), shape[1], data.substr(begin, end - begin)});
    if (shape[0].get<std::uint64_t>() * row_bytes(tensor) != tensor.bytes.size()) {
      throw TraceError("it is corrupt: a tensor's shape does not fit its size");
    }
    covered += end - begin;
  }
  if (covered != data.size() ||
      metadata.at("crc32") != std::to_string(crc32(data, crc32(file.text)))) {
    throw TraceError("it is corrupt: its checksum is wrong");
  }
  return file;
}

}  // namespace gradaudit::store
