// Memory straight from the system: zeroed, committed on first touch, and in huge pages where they are allowed.
#pragma once

#include <utility>

#include "operations.h"

namespace forerun {

constexpr Index kHugePageBytes = 2 << 20;

class Pages {
 public:
  Pages() = default;
  explicit Pages(Index bytes);
  Pages(Pages&& other) noexcept { *this = std::move(other); }
  Pages& operator=(Pages&& other) noexcept;
  ~Pages();

  char* data() const { return data_; }
  Index bytes() const { return bytes_; }
  // Hands over the first pages, enough for `bytes`.
  Pages split(Index bytes);

 private:
  char* data_ = nullptr;
  Index bytes_ = 0;
};

// Places allocations end to end, so that matrices smaller than a huge page share one. Each is freed on its own.
class Arena {
 public:
  Pages take(Index bytes);

 private:
  Pages spare_;
};

}  // namespace forerun
