// How kernels cut their work into tasks and register tiles, and fetch ahead of it.
#pragma once

#include "vector.h"

namespace forerun {
namespace {

// Below this many elements, handing work to another core takes longer than doing it.
constexpr Index kLeastSharedElements = 24 << 10;

// Calls body(item) for `count` items that each touch `elements` numbers, on other threads only if that pays.
template <class Body>
void for_each(Threads& threads, Index count, Index elements, const Body& body) {
  if (count * elements >= kLeastSharedElements)
    return in_parallel(threads, count, [&](Index item, int) { body(item); });
  for (Index item = 0; item < count; ++item) body(item);
}

// The fewest near-equal pieces of at most `limit`: 13 rows make tiles of 7 and 6, not a slow one of 1.
struct Pieces {
  Index count, least, larger;

  Pieces(Index total, Index limit) : count(ceil_div(total, limit)), least(total / count), larger(total % count) {}
  Index begin(Index piece) const { return piece * least + min(piece, larger); }
  Index size(Index piece) const { return least + (piece < larger); }
};

// Calls body.operator()<size>(), for a size from 1 to Limit.
template <int Limit, class Body>
FORERUN_INLINE void with_constant(Index size, const Body& body) {
  if constexpr (Limit > 1) {
    if (size < Limit) return with_constant<Limit - 1>(size, body);
  }
  body.template operator()<Limit>();
}

// The address may lie past any buffer, as a prefetch cannot fault.
template <int Bytes>
FORERUN_INLINE void prefetch(uintptr_t address) {
  FORERUN_UNROLL
  for (int offset = 0; offset < Bytes; offset += kLineBytes) __builtin_prefetch((const void*)(address + offset));
}

// Fetches the next stretch of memory while the present one is read `passes` times, a share in each pass, so that
// memory stays busy for as long as the arithmetic does.
class Prefetcher {
 public:
  Prefetcher() = default;
  explicit Prefetcher(Index passes) : next_(0), share_(ceil_div(kWhole, passes)) {}

  Prefetcher at(const void* start) const {
    Prefetcher moved = *this;
    moved.next_ = uintptr_t(start);
    return moved;
  }

  Prefetcher shifted(Index bytes) const { return at(reinterpret_cast<const void*>(next_ + bytes)); }

  // `Bytes` in each of some planes, which lie `plane_bytes` apart.
  template <int Bytes, int Planes = 1>
  FORERUN_INLINE void after_reading(Index plane_bytes = 0) {
    FORERUN_UNROLL
    for (int plane = 0; plane < Planes; ++plane) prefetch<Bytes>(next_ + plane * plane_bytes);
    next_ += (Bytes * share_ + kWhole - 1) / kWhole;
  }

 private:
  static constexpr uintptr_t kWhole = 1024;
  uintptr_t next_, share_;
};

}  // namespace
}  // namespace forerun
