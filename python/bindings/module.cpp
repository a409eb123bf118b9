#include "python/bindings/bindings.h"

PYBIND11_MODULE(_core, module) {  // NOLINT
  module.doc() = "The C++ core of gradaudit. Private.";
  gradaudit::bind_config(module);
  gradaudit::bind_report(module);
  gradaudit::bind_local(module);
  gradaudit::bind_shards(module);
  gradaudit::bind_audit(module);
  gradaudit::bind_inquiry(module);
  gradaudit::bind_live(module);
  gradaudit::bind_probes(module);
  gradaudit::bind_trace(module);
  gradaudit::bind_cuda_graph(module);
}
