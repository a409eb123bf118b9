// One observation of one tensor.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "src/fingerprint.h"
#include "src/site.h"
#include "src/view.h"

namespace gradaudit {

inline constexpr int kHost = -1;

// What is known of an observation when it is enqueued.
struct Label {
  Site site;
  DType dtype = DType::Float32;
  Shape shape;
  int device = kHost;  // Or a CUDA device's index.
  bool requires_grad = false;
  int graph = 0;       // From 1, in the order of capture; 0 in eager.
  int replay = 0;      // From 1; 0 in eager.
  int order = 0;       // Among a replay's observations, or eager's since the last read.
  int invocation = 0;  // The same, among those of this name.
};

struct Record : Label {
  Fingerprint fingerprint;
  std::shared_ptr<const std::vector<std::byte>> values;  // Row-major; null unless they were kept.
  // In their place, where they lie in the log on `device`. They last until a probe next runs.
  const std::byte* lent = nullptr;
};

// Scalars `first` to `first + out.size()` of a record that has values.
void decode_values(const Record& record, std::size_t first, std::span<double> out);

}  // namespace gradaudit
