// Stands in for csrc/pages.cpp under `make sanitize`. The address sanitizer knows no bounds within mapped pages, so
// here each matrix and each cache is a heap block of exactly its size.
#include "../../../kernels/forerun_kernels/cpu/csrc/pages.h"

#include <cstdlib>
#include <cstring>
#include <new>

namespace forerun {

Pages::Pages(Index bytes) : bytes_(bytes) {
  void* start;
  if (posix_memalign(&start, 4096, bytes)) throw std::bad_alloc();
  data_ = static_cast<char*>(std::memset(start, 0, bytes));
}

Pages& Pages::operator=(Pages&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

Pages::~Pages() { std::free(data_); }

Pages Arena::take(Index bytes) { return Pages(bytes); }

}  // namespace forerun
