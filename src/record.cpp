#include "src/record.h"

#include <cstring>

#include "src/scalar.h"

namespace gradaudit {

void decode_values(const Record& record, std::size_t first, std::span<double> out) {
  const int shift = record.dtype == DType::Float4E2M1Pair ? 1 : 0;  // Two scalars share a byte.
  const auto* values = record.values->data();
  with_format(record.dtype, [&]<typename Format>(Format) {
    typename Format::Bits bits{};
    for (std::size_t i = 0; i < out.size(); ++i) {
      const std::size_t index = first + i;
      std::memcpy(&bits, values + (index >> shift) * sizeof bits, sizeof bits);
      out[i] = static_cast<double>(Format::decode(bits, static_cast<int>(index % 2)));
    }
  });
}

}  // namespace gradaudit
