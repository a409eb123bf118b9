// A safetensors file whose metadata holds one text and a checksum.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace gradaudit::store {

// A matrix. Wider types come first in a file, so that all are aligned.
struct StoredTensor {
  std::string name;
  std::string dtype;  // "F64", "U64" or "U8".
  std::uint64_t columns = 0;
  std::string_view bytes;
};

struct TensorFile {
  std::string text;
  std::vector<StoredTensor> tensors;

  // Throws unless there is such a tensor.
  [[nodiscard]] std::string_view bytes_of(std::string_view name, std::string_view dtype,
                                          std::uint64_t columns) const;
};

std::string to_safetensors(const TensorFile& file);

// The result borrows `bytes`. Throws a TraceError, or a JSON exception for a field of a wrong type.
TensorFile from_safetensors(std::string_view bytes);

}  // namespace gradaudit::store
