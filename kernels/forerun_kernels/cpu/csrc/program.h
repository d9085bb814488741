// Recorded kernel calls, run one after another.
#pragma once

#include <variant>
#include <vector>

#include "operations.h"
#include "pool.h"
#include "shm_buffer.h"

namespace forerun {

using Operation = std::variant<Embed, RmsNorm, Linear, Rotate, Store, Move, Attend, Glu, MixExperts, Convolve,
                               DeltaRule, Scale, SoftCap, TakeRows, PutRows, AddUp, Gather>;
using Program = std::vector<Operation>;

// Python has checked the shapes. What index buffers hold can change between runs, so it is checked here, and a bad
// index throws std::out_of_range before its operation starts.
void run(const Program& program, const KernelSet& kernels, Pool& pool);

}  // namespace forerun
