#include "src/record.h"

#include <cstring>
#include <fstream>
#include <stdexcept>

#include "src/scalar.h"

namespace gradaudit {

void shelve(Record& record, const std::string& file) {
  if (!record.values) return;
  std::ofstream out(file, std::ios::binary | std::ios::app | std::ios::ate);
  const Shelved place{file, static_cast<std::uint64_t>(out.tellp()), record.values->size()};
  out.write(reinterpret_cast<const char*>(record.values->data()), std::ssize(*record.values));
  if (!out.flush()) throw std::runtime_error("could not write a tensor's values to " + file);
  record.shelved = std::make_shared<const Shelved>(place);
  record.values.reset();
}

Values::Values(const Record& record) : dtype_(record.dtype), bytes_(record.values) {
  if (bytes_) return;
  const auto& [file, offset, size] = *record.shelved;
  std::vector<std::byte> bytes(size);
  std::ifstream in(file, std::ios::binary);
  in.seekg(static_cast<std::streamoff>(offset));
  if (!in.read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes)))
    throw std::runtime_error("could not read a tensor's values from " + file);
  bytes_ = std::make_shared<const std::vector<std::byte>>(std::move(bytes));
}

void Values::decode(std::size_t first, std::span<double> out) const {
  const int shift = dtype_ == DType::Float4E2M1Pair ? 1 : 0;  // Two scalars share a byte.
  const auto* values = bytes_->data();
  with_format(dtype_, [&]<typename Format>(Format) {
    typename Format::Bits bits{};
    for (std::size_t i = 0; i < out.size(); ++i) {
      const std::size_t index = first + i;
      std::memcpy(&bits, values + (index >> shift) * sizeof bits, sizeof bits);
      out[i] = static_cast<double>(Format::decode(bits, static_cast<int>(index % 2)));
    }
  });
}

}  // namespace gradaudit
