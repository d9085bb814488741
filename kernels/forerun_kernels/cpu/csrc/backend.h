// One instruction set's kernels, with the threads and memory that they use.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "operations.h"
#include "pages.h"
#include "pool.h"

namespace forerun {

struct InstructionSet {
  std::string name;
  const KernelSet* kernels;
  void (*request)() = nullptr;  // asks the system for what the kernels need
};

// Those this processor can run, fastest first.
std::vector<InstructionSet> instruction_sets();

// A matrix or a cache, and the memory it points into.
template <class T>
struct Owned {
  T value;
  Pages pages;
};

// What `Experts` points into. The weights belong to others.
struct ExpertLists {
  std::vector<Matrix> gate_ups, downs;
};

class Backend {
 public:
  Backend(const std::string& instruction_set, int threads);

  Owned<Matrix> new_matrix(Format format, Index outputs, Index inputs, Index group_size);
  Owned<Cache> new_cache(Cache shape);
  // Bytes a second: the best of a few passes over fresh memory, in one stream or several for each thread.
  double read_bandwidth(Index bytes);

  const KernelSet& kernels;
  Pool pool;
  // The pool runs one job at a time.
  std::mutex turn;

 private:
  // Apart, since a matrix that is freed once it is quantized would break up its copy's huge pages.
  Arena dense_, quantized_;
  Index caches_ = 0;
};

}  // namespace forerun
