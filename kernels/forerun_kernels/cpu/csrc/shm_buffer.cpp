#include "shm_buffer.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <stdexcept>
#include <thread>

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace forerun {
namespace {

using Word = std::atomic<uint32_t>;

struct Header {
  alignas(128) Word arrived;
  alignas(128) Word rounds;
  Word sleepers;
};

// std::atomic's own waiting has no deadline, and does not reach other processes.
#ifdef __linux__
void doze(Word& word, uint32_t value) {
  timespec longest{0, 100'000'000};
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &longest, nullptr, 0);
}

void wake(Word& word) { syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0); }
#else
void doze(Word&, uint32_t) { std::this_thread::sleep_for(std::chrono::microseconds(50)); }

void wake(Word&) {}
#endif

Header& header(const ShmBuffer& shm) { return *reinterpret_cast<Header*>(shm.memory); }

Index side_floats(const ShmBuffer& shm) { return (shm.bytes - Index(sizeof(Header))) / Index(2 * sizeof(float)); }

// The side of the round that this rank has yet to arrive in.
float* next_side(const ShmBuffer& shm) {
  return reinterpret_cast<float*>(shm.memory + sizeof(Header)) + header(shm).rounds % 2 * side_floats(shm);
}

Index rows_a_round(const ShmBuffer& shm, Index width) {
  if (width > side_floats(shm)) throw std::runtime_error("one row does not fit in the shared buffer");
  return side_floats(shm) / std::max<Index>(width, 1);
}

void arrive_and_wait(const ShmBuffer& shm) {
  Header& shared = header(shm);
  uint32_t round = shared.rounds;
  if (++shared.arrived == shm.size) {
    shared.arrived = 0;
    ++shared.rounds;
    if (shared.sleepers > 0) wake(shared.rounds);
    return;
  }
  auto began = std::chrono::steady_clock::now();
  while (shared.rounds == round) {
    double waited = std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
    if (waited > shm.deadline_seconds) throw std::runtime_error("a rank did not arrive within the deadline");
    if (waited < shm.spin_seconds) continue;
    ++shared.sleepers;
    doze(shared.rounds, round);
    --shared.sleepers;
  }
}

float* row_of(const View& view, Index row) { return view.data + row * view.stride; }

// In stretches of a fixed length, which the compiler turns into vectors.
void add(const float* __restrict from, float* __restrict to, Index count) {
  constexpr Index kStretch = 16;
  Index at = 0;
  for (; at + kStretch <= count; at += kStretch) {
    for (Index i = 0; i < kStretch; ++i) to[at + i] += from[at + i];
  }
  for (; at < count; ++at) to[at] += from[at];
}

}  // namespace

void add_up(const AddUp& op) {
  const auto& [shm, partial, total] = op;
  Index width = total.width, most = rows_a_round(shm, shm.size * width);
  for (Index first = 0; first < total.rows; first += most) {
    Index rows = std::min(most, total.rows - first);
    float* side = next_side(shm);
    auto slot = [side, rows, width](Index rank, Index row) { return side + (rank * rows + row) * width; };
    for (Index row = 0; row < rows; ++row) std::copy_n(row_of(partial, first + row), width, slot(shm.rank, row));
    arrive_and_wait(shm);
    for (Index row = 0; row < rows; ++row) {
      for (Index rank = 0; rank < shm.size; ++rank) add(slot(rank, row), row_of(total, first + row), width);
    }
  }
}

void gather(const Gather& op) {
  const auto& [shm, part, whole, column] = op;
  Index width = whole.width, most = rows_a_round(shm, width);
  for (Index first = 0; first < whole.rows; first += most) {
    Index rows = std::min(most, whole.rows - first);
    float* side = next_side(shm);
    for (Index row = 0; row < rows; ++row) {
      std::copy_n(row_of(part, first + row), part.width, side + row * width + column);
    }
    arrive_and_wait(shm);
    if (shm.rank != 0) continue;
    for (Index row = 0; row < rows; ++row) std::copy_n(side + row * width, width, row_of(whole, first + row));
  }
}

}  // namespace forerun
