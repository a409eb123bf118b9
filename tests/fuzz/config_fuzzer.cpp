// Any bytes are a config or get a ConfigError, and a config can be written and read back.
#include <cstdint>
#include <cstdlib>

#include "src/config/reader.h"
#include "src/store/config_writer.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  gradaudit::Config config;
  try {
    gradaudit::read_settings({reinterpret_cast<const char*>(data), size}, "fuzz", config);
  } catch (const gradaudit::ConfigError&) {
    return 0;
  }
  static_cast<void>(select(config, {"blocks.0.attn[0]", gradaudit::Kind::Grad}));
  gradaudit::Config again;
  gradaudit::read_settings(write_config(config), "written", again);
  if (write_config(again) != write_config(config)) std::abort();
  return 0;
}
