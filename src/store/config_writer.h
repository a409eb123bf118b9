// A config as JSON, which read_settings reads back.
#pragma once

#include <string>

#include "src/config/config.h"

namespace gradaudit {

// All keys but the loops.
std::string write_config(const Config& config);

}  // namespace gradaudit
