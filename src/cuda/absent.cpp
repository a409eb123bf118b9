// Stands in for the CUDA sources in a build for the CPU alone.
#include <stdexcept>

#include "src/cuda/device_log.h"
#include "src/cuda/inspection.h"
#include "src/cuda/shake.h"

namespace gradaudit::cuda {
namespace {

[[noreturn]] void refuse() {
  throw std::runtime_error(
      "this gradaudit was built without CUDA, and cannot read CUDA tensors; "
      "reinstall it with nvcc on the PATH");
}

}  // namespace

int toolkit_version() {
  return 0;
}

std::uint64_t capture_id(int /*device*/, Stream /*stream*/) {
  refuse();
}

GraphMap inspect(Graph /*graph*/) {
  refuse();
}

Graph graph_being_captured(Stream /*stream*/) {
  refuse();
}

void write_verbose_dump(Graph /*graph*/, const std::string& /*path*/) {
  refuse();
}

void survey(const View& /*view*/, float* /*has_fraction*/, float* /*largest*/, Stream /*stream*/) {
  refuse();
}

void shake(const View& /*view*/, const Shake& /*settings*/, Stream /*stream*/) {
  refuse();
}

void free_retired() {}

std::size_t device_bytes() {
  return 0;
}

std::unique_ptr<DeviceLog> open_log(int /*device*/, std::size_t /*capacity*/,
                                    bool /*values_on_host*/) {
  refuse();
}

}  // namespace gradaudit::cuda
