#include "src/record.h"

#include <cstring>

#include "src/scalar.h"

namespace gradaudit {

void decode_values(const Record& record, std::size_t first, std::span<double> out) {
  const std::size_t per_unit = record.dtype == DType::Float4E2M1Pair ? 2 : 1;
  with_format(record.dtype, [&]<typename Format>(Format) {
    typename Format::Bits bits{};
    for (std::size_t i = 0; i < out.size(); ++i) {
      const std::size_t index = first + i;
      std::memcpy(&bits, record.values->data() + index / per_unit * sizeof bits, sizeof bits);
      out[i] = static_cast<double>(Format::decode(bits, static_cast<int>(index % 2)));
    }
  });
}

}  // namespace gradaudit
