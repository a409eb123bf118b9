// What leaves a rank when several are held against another number of them.
#pragma once

#include "src/trace.h"

namespace gradaudit {

// One record with a sketch for each state and final gradient: by its place in the whole tensor, if
// that is known. The others have no sketch:
// - in the start, the state as the rank itself has it;
// - in a step, one input for all the data that a site was fed, as a vector whose `order` is its
// rows;
// - last in a step, its work: the narrowest type that it computed in, and a hash of its activations
//   and of the gradients that it made itself.
Trace share_of(const Trace& trace);

// Whether a rank's record is a piece of a whole tensor, and none of those others.
bool is_piece(const Record& record);

}  // namespace gradaudit
