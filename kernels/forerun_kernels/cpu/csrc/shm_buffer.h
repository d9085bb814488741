// Collectives among the ranks of one machine, in a shared buffer: memory that all of them map, and that starts as zeros.
//
// In each round every rank writes its part, waits for the others, and reads. Rounds take turns on two sides of the
// buffer, so one wait a round is enough: nobody writes a side again before all have left it for the round between.
#pragma once

#include "operations.h"

namespace forerun {

struct ShmBuffer {
  char* memory;
  Index bytes, rank, size;
  double spin_seconds, deadline_seconds;
};

struct AddUp {
  ShmBuffer shm;
  View partial, total;
};

// `part` becomes the columns of rank 0's `whole` that start at `column`.
struct Gather {
  ShmBuffer shm;
  View part, whole;
  Index column;
};

// Both throw std::runtime_error when a rank misses the deadline, after which the shared buffer is of no use.
void add_up(const AddUp& op);
void gather(const Gather& op);

}  // namespace forerun
