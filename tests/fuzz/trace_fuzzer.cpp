// Any bytes are a step or get a TraceError, and a step can be compared with another.
#include <cstdint>
#include <cstring>

#include "checks/audit.h"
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
  const std::string text = store::dump_json(header);
  length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text + data;
} catch (const std::exception&) {
  return bytes;
}

// Against itself with its records one place on.
void compare_with_shifted(const Trace& trace, Config::Check check) {
  auto shifted = std::make_shared<Trace>(trace);
  std::vector<Record>& records = shifted->steps[0].records;
  for (std::size_t i = 1; i < records.size(); ++i) {
    std::swap(records[i - 1].fingerprint, records[i].fingerprint);
  }
  const Config config{.check = check};
  Parity parity =
      compare_runs(config, std::make_shared<Trace>(trace), shifted, std::make_shared<Trace>());
  Runs runs;
  const Report report = conclude(config, runs, parity);
  to_json(report);
  to_text(report);
}

}  // namespace
}  // namespace gradaudit

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using gradaudit::Config;
  gradaudit::Trace trace;
  try {
    gradaudit::Step step = gradaudit::store::decode_step(
        gradaudit::sealed({reinterpret_cast<const char*>(data), size}), trace);
    trace.steps.push_back(std::move(step));
  } catch (const gradaudit::TraceError&) {
    return 0;
  }
  for (const auto check : {Config::Check::Parity, Config::Check::Accumulation}) {
    gradaudit::compare_with_shifted(trace, check);
  }
  return 0;
}
