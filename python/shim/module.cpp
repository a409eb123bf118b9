#include "python/shim/shim.h"

PYBIND11_MODULE(_shim, module) {  // NOLINT
  module.doc() = "What gradaudit needs of libtorch. Private.";
  gradaudit::bind_call(module);
  gradaudit::bind_tape(module);
  gradaudit::bind_hooks(module);
}
