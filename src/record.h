// One observation of one tensor.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "src/fingerprint.h"
#include "src/placement.h"
#include "src/site.h"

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
  // With one, it repeats the record before it, by the positions in the whole tensor.
  std::shared_ptr<const Placement> placement;
};

// Where values lie in one of an audit's temporary files.
struct Shelved {
  std::string file;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

struct Record : Label {
  Fingerprint fingerprint;
  std::shared_ptr<const std::vector<std::byte>> values;  // Row-major; null unless they were kept.
  // In their place, where they lie in the log on `device`. They last until a probe next runs.
  const std::byte* lent = nullptr;
  std::shared_ptr<const Shelved> shelved;  // Or on disk.
};

// Moves its values, if it has any, to the end of a file.
void shelve(Record& record, const std::string& file);

// Those of a record, wherever they were kept.
class Values {
 public:
  explicit Values(const Record& record);

  // Scalars `first` to `first + out.size()`.
  void decode(std::size_t first, std::span<double> out) const;

 private:
  DType dtype_;
  std::shared_ptr<const std::vector<std::byte>> bytes_;
};

}  // namespace gradaudit
