// Reads configs from YAML. Keys that the text holds replace those in `config`; others stay.
#pragma once

#include <filesystem>
#include <string>

#include "src/config/config.h"

namespace gradaudit {

void read_config_file(const std::filesystem::path& path, Config& config);

// For settings that a program wrote as YAML or JSON. Errors start with `origin`.
void read_settings(const std::string& text, const std::string& origin, Config& config);

}  // namespace gradaudit
