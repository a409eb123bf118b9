// Compares activations however a batch is split.
#pragma once

#include <cstdint>
#include <map>

#include "src/trace.h"

namespace gradaudit {

// What all of a step's records of one site add up to.
struct Pooled {
  double squares = 0;
  double largest = 0;
  std::int64_t elements = 0;
  std::int64_t rows = 0;
  int records = 0;
};

// Of each input and value that is no scalar. An evaluation is no micro-batch, and is left out.
std::map<Site, Pooled> pool(const Step& step);

// The first record of the whole batch whose site the micro-batches reach too; null if there is
// none.
const Record* first_shared(const Step& whole, const std::map<Site, Pooled>& parts);

// Whether the same elements came in more parts.
bool is_in_parts(const Pooled& whole, const Pooled& parts);

// Whether some module gets in several calls what it gets in fewer in `whole`.
bool is_split(const Step& whole, const Step& split);

}  // namespace gradaudit
