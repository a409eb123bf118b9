// Any bytes are a step or get a TraceError, and a step can be compared with another.
#include <cstdint>
#include <cstring>

#include "checks/audit.h"
#include "checks/runs/stored.h"
#include "src/json.h"
#include "src/store/files.h"
#include "src/store/step_file.h"

namespace gradaudit {
namespace {

// Mends the checksum, or no mutation would get past it.
std::string sealed(std::string bytes) try {
  std::uint64_t length = 0;
  if (bytes.size() < sizeof length) return bytes;
  std::memcpy(&length, bytes.data(), sizeof length);
  if (length > bytes.size() - sizeof length) return bytes;
  nlohmann::json header = store::parse_json(bytes.substr(sizeof length, length));
  const std::string data = bytes.substr(sizeof length + length);
  nlohmann::json& metadata = header.at("__metadata__");
  metadata["crc32"] =
      std::to_string(store::crc32(data, store::crc32(metadata.at("gradaudit").get<std::string>())));
  const std::string text = dump_json(header);
  length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text + data;
} catch (const std::exception&) {
  return bytes;
}

// Against itself with its records one place on.
void compare_with_shifted(const Trace& trace, Check check, bool has_other_reference) {
  Trace shifted = trace;
  std::vector<Record>& records = shifted.steps[0].records;
  for (std::size_t i = 1; i < records.size(); ++i) {
    std::swap(records[i - 1].fingerprint, records[i].fingerprint);
  }
  const Report report =
      audit({.checks = {check}}, stored_runs(trace, std::move(shifted)), {has_other_reference});
  to_json(report);
  to_text(report);
}

}  // namespace
}  // namespace gradaudit

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using gradaudit::Check;
  gradaudit::Trace trace;
  try {
    gradaudit::Step step = gradaudit::store::decode_step(
        gradaudit::sealed({reinterpret_cast<const char*>(data), size}), trace);
    trace.steps.push_back(std::move(step));
  } catch (const gradaudit::TraceError&) {
    return 0;
  }
  for (const auto check : {Check::Parity, Check::Accumulation}) {
    for (const bool other : {false, true}) gradaudit::compare_with_shifted(trace, check, other);
  }
  return 0;
}
