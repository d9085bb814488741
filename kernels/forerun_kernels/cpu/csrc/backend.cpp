#include "backend.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>

#include "processor.h"

namespace forerun {
namespace {

constexpr Index kCacheStagger = 317 << 12;  // the golden section of a huge page, which spreads any number evenly

const KernelSet& kernels_named(const std::string& name) {
  for (const InstructionSet& set : instruction_sets()) {
    if (set.name != name) continue;
    if (set.request) set.request();
    return *set.kernels;
  }
  throw std::invalid_argument("this processor cannot run the " + name + " kernels");
}

}  // namespace

std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets;
  const Features has = features();
#ifdef __x86_64__
  if (has.amx) sets.push_back({"amx", &amx_kernels, request_tiles});
  if (has.avx512_bf16) sets.push_back({"avx512_bf16", &avx512_bf16_kernels});
  if (has.avx512_vnni) sets.push_back({"avx512_vnni", &avx512_vnni_kernels});
  if (has.avx_vnni) sets.push_back({"avx_vnni", &avx_vnni_kernels});
  if (has.avx2) sets.push_back({"avx2", &avx2_kernels});
#endif
  sets.push_back({"portable", &portable_kernels});
  if (has.twin) sets.push_back({"amx_twin", &amx_twin_kernels});
  return sets;
}

Backend::Backend(const std::string& instruction_set, int threads)
    : kernels(kernels_named(instruction_set)), pool(threads) {}

Owned<Matrix> Backend::new_matrix(Format format, Index outputs, Index inputs, Index group_size) {
  Matrix matrix = kernels.lay_out(format, outputs, inputs, group_size);
  Pages pages = (group_size ? quantized_ : dense_).take(matrix.bytes);
  matrix.data = pages.data();
  return {matrix, std::move(pages)};
}

Owned<Cache> Backend::new_cache(Cache shape) {
  // All layers' caches fill in step. Each starts elsewhere in its first huge page, or one pass would fault in a new
  // one for every layer, which takes several steps' time.
  Index offset = caches_++ * kCacheStagger % kHugePageBytes;
  Pages pages(offset + kernels.cache_bytes(shape));
  shape.data = pages.data() + offset;
  return {shape, std::move(pages)};
}

double Backend::read_bandwidth(Index bytes) {
  Pages pages(bytes);
  // Untouched pages would all be the same page of zeros.
  std::fill_n(pages.data(), bytes, 1);
  double best = 0;
  for (int pass = 0; pass < 9; ++pass) {
    auto start = std::chrono::steady_clock::now();
    kernels.read(pages.data(), bytes, 1 << pass % 3, pool);
    best = std::max(best, bytes / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

}  // namespace forerun
