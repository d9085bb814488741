#include "pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>

namespace forerun {
namespace {

constexpr Index kArenaBytes = 256 << 20;

Index whole_pages(Index bytes) {
  Index page = sysconf(_SC_PAGESIZE);
  return (bytes + page - 1) / page * page;
}

}  // namespace

Pages::Pages(Index bytes) : bytes_(whole_pages(bytes) + kHugePageBytes) {
  void* start = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<char*>(start);
  split(-uintptr_t(start) % kHugePageBytes);
  *this = split(bytes);
#ifdef MADV_HUGEPAGE
  madvise(data_, bytes_, MADV_HUGEPAGE);
#endif
}

Pages& Pages::operator=(Pages&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

Pages::~Pages() {
  if (bytes_ > 0) munmap(data_, bytes_);
}

Pages Pages::split(Index bytes) {
  Pages first;
  first.data_ = data_;
  first.bytes_ = whole_pages(bytes);
  data_ += first.bytes_;
  bytes_ -= first.bytes_;
  return first;
}

Pages Arena::take(Index bytes) {
  if (bytes > spare_.bytes()) spare_ = Pages(std::max(bytes, kArenaBytes));
  return spare_.split(bytes);
}

}  // namespace forerun
