// The layout of a layer's keys and values: [shelves][keys, values][heads][kShelfSlots][head_dim].
//
// A slot is `block * block_size + offset`, so the layout is the same for any block size. Shelves keep a head's
// consecutive blocks adjacent, while a cache that is barely used still touches few pages. The keys of each kLanes
// slots are transposed into pairs, a slot to a lane, whose parts are two consecutive dimensions.
#pragma once

#include "elements.h"
#include "rowwise.h"

namespace forerun {
namespace {

constexpr Index kShelfSlots = 256;
// Attention reads values in whole vectors, and so a little past the last one.
constexpr Index kOverreadBytes = 4 * sizeof(Floats);

enum Side { kKeys, kValues };

Index cache_bytes(const Cache& cache) {
  Index bytes = round_up(cache.blocks * cache.block_size, kShelfSlots) * 2 * cache.heads * cache.head_dim;
  with_element(cache.format, [&](auto element) { bytes *= sizeof element; });
  return bytes + kOverreadBytes;
}

const int32_t* table_of(const Rows& rows, Index row) { return rows.tables + rows.sequences[row] * rows.table_width; }

FORERUN_INLINE Index slot_of(const Cache& cache, const int32_t* table, uint32_t position) {
  uint32_t size = cache.block_size;
  return table[position / size] * cache.block_size + position % size;
}

// The kLanes slots around `slot`.
template <class T>
FORERUN_INLINE T* run_of(const Cache& cache, Side side, Index head, Index slot) {
  Index shelf = (slot / kShelfSlots * 2 + side) * cache.heads + head;
  return reinterpret_cast<T*>(cache.data) +
         (shelf * kShelfSlots + slot % kShelfSlots / kLanes * kLanes) * cache.head_dim;
}

template <class T>
constexpr Index key_offset(Index lane, Index dimension) {
  return dimension / 2 * kPair + pair_offset<T>(lane, dimension % 2);
}

template <class T>
FORERUN_INLINE T* value_of(const Cache& cache, Index head, Index slot) {
  return run_of<T>(cache, kValues, head, slot) + slot % kLanes * cache.head_dim;
}

template <class T>
void store_head(const Store& op, Index row, Index head) {
  Index size = op.cache.head_dim;
  Index slot = slot_of(op.cache, table_of(op.rows, row), own_place(op.rows, row)), lane = slot % kLanes;
  const float *key = row_of(op.keys, row) + head * size, *value = row_of(op.values, row) + head * size;
  T *keys = run_of<T>(op.cache, kKeys, head, slot), *values = value_of<T>(op.cache, head, slot);
  for (Index i = 0; i < size; i += kLanes) {
    T rounded[kLanes];
    save_rounded(rounded, load(key + i, size - i), kLanes);
    for (Index j = 0; j < min<Index>(kLanes, size - i); j += 2) {
      keys[key_offset<T>(lane, 0) + (i + j) * kLanes] = rounded[j];
      keys[key_offset<T>(lane, 1) + (i + j) * kLanes] = rounded[j + 1];
    }
    save_rounded(values + i, load(value + i, size - i), size - i);
  }
}

void store(const Store& op, Threads& threads) {
  with_element(op.cache.format, [&]<class T>(T) {
    // A transposed key touches a cache line for every two dimensions.
    for_each(threads, op.cache.heads, (op.keys.rows + kLanes) * op.cache.head_dim, [&](Index head) {
      for (Index row = 0; row < op.keys.rows; ++row) store_head<T>(op, row, head);
    });
  });
}

template <class T>
void move_head(const Cache& cache, Index head, Index source, Index target) {
  const T* from = run_of<T>(cache, kKeys, head, source) + key_offset<T>(source % kLanes, 0);
  T* to = run_of<T>(cache, kKeys, head, target) + key_offset<T>(target % kLanes, 0);
  for (Index i = 0; i < cache.head_dim * kLanes; i += kPair) {
    to[i] = from[i];
    to[i + key_offset<T>(0, 1)] = from[i + key_offset<T>(0, 1)];
  }
  memmove(value_of<T>(cache, head, target), value_of<T>(cache, head, source), cache.head_dim * sizeof(T));
}

void move(const Move& op, Threads& threads) {
  with_element(op.cache.format, [&]<class T>(T) {
    for_each(threads, op.cache.heads, (op.count + kLanes) * op.cache.head_dim, [&](Index head) {
      for (Index i = 0; i < op.count; ++i) move_head<T>(op.cache, head, op.sources[i], op.targets[i]);
    });
  });
}

}  // namespace
}  // namespace forerun
