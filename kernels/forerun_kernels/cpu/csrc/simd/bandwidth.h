// Reading memory and doing nothing with it: the ceiling for every kernel that streams weights.
#pragma once

#include "linear.h"

namespace forerun {
namespace {

constexpr Index kReadTaskBytes = 1 << 20;

// Reads whole tasks only, each as `streams` interleaved parts; `streams` is a power of two.
void read(const char* data, Index bytes, int streams, Threads& threads) {
  in_parallel(threads, bytes / kReadTaskBytes, [=](Index task, int) {
    const char* start = data + task * kReadTaskBytes;
    Index part = kReadTaskBytes / streams;
    Words seen{};
    for (Index offset = 0; offset < part; offset += kLineBytes) {
      for (const char* line = start + offset; line < start + kReadTaskBytes; line += part) {
        __builtin_prefetch(line + kPrefetchBytes);
        seen |= load<Words>(line);
      }
    }
    [[maybe_unused]] volatile Words kept = seen;
  });
}

}  // namespace
}  // namespace forerun
