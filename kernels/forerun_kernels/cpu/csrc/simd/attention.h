// Paged causal attention, in three passes: scores, softmax, and the weighted sum of values.
//
// A score is one chain over the dimensions and an output is one chain over the positions, so neither depends on
// which queries share a tile. A task is one KV head for a bundle of one sequence's rows.
//
// A tree's keys are scored where they lie, as a chain's are. Each query then brings its detour's scores to their
// positions, and adds its detour's values last.
#pragma once

#include "attention_tiles.h"
#include "bundles.h"

namespace forerun {
namespace {

constexpr Index kBundleQueries = 8 * kTileQueries;
// While a window of chunks is read, the next is fetched, as one stream for each of a chunk's runs.
constexpr Index kWindowChunks = kPlanar ? 8 : 1;
constexpr Index kWindowsAhead = kPlanar ? 1 : 2;  // for the reason given at kPrefetchBytes
constexpr Index kMostRunsAhead = (kWindowsAhead + 1) * kWindowChunks * kTileVectors;

// Where a task starts to read, and counts positions from. It skips only whole chunks, so that a position's lane in the
// softmax's sum does not depend on the bundle.
Index origin_of(const Bundle& bundle) { return bundle.begin / kChunk * kChunk; }

// Where a task's arrays start in its thread's scratch memory, in floats.
struct AttentionScratch {
  Index side_runs, score_stride, mixes, queries, totals, runs, gathered, size;

  AttentionScratch(Index count, Index length, Index head_dim)
      : side_runs(ceil_div(length, kChunk) * kTileVectors),
        score_stride((side_runs + 1) * kLanes),
        mixes(count * score_stride),
        queries(mixes + count * round_up(head_dim, kChunk)),
        totals(queries + count * head_dim),
        runs(round_up(totals + count, kLanes)),
        gathered(runs + (2 * side_runs + kMostRunsAhead) * sizeof(void*) / sizeof(float)),
        size(gathered + kChunk * head_dim + kOverreadBytes / sizeof(float)) {}
};

template <class T>
class AttentionTask {
 public:
  AttentionTask(const Attend& op, Share share, char* scratch)
      : op_(op),
        head_(share.head),
        head_dim_(op.cache.head_dim),
        group_(op.queries.width / head_dim_ / op.cache.heads),
        first_row_(share.bundle.first_row),
        count_(share.bundle.rows * group_),
        origin_(origin_of(share.bundle)),
        straight_(share.bundle.straight - origin_),
        longest_(share.bundle.reach - origin_),
        table_(table_of(op.rows, first_row_)),
        whole_runs_(op.cache.block_size % kLanes == 0),
        tiles_(count_, kTileQueries),
        window_(min(kWindowChunks, ceil_div(longest_, kChunk))),
        fetcher_(kLanes * head_dim_ * sizeof(T), tiles_.count),
        at_(count_, longest_, head_dim_),
        scratch_(reinterpret_cast<float*>(scratch)) {}

  // `next` is what this thread will probably work on afterwards.
  void run(Share next) {
    find_runs(next);
    find_stretches();
    read_queries();
    for (Index start = 0; start < longest_; start += kChunk) score(start);
    for (Index query = 0; query < count_; ++query) {
      const Stretch own = stretch(query);
      if (own.turn < own.end) straighten(query);
      scratch_[at_.totals + query] = soften(scores(query), own.begin, own.end, sink(query));
    }
    memset(scratch_ + at_.mixes, 0, (at_.queries - at_.mixes) * sizeof(float));
    for (Index start = 0; start < straight_; start += kChunk) mix(start);
    for (Index row = 0; row < count_ / group_; ++row) mix_detour(row);
    for (Index query = 0; query < count_; ++query) write_output(query);
  }

 private:
  // As `Sight`, from the origin.
  struct Stretch {
    Index begin, turn, end;
  };

  const Stretch& stretch(Index query) const { return stretches_[uint32_t(query) / uint32_t(group_)]; }
  const float* sink(Index query) const { return op_.sinks ? op_.sinks + head_ * group_ + query % group_ : nullptr; }
  float* scores(Index query) const { return scratch_ + query * at_.score_stride; }
  const T** runs() const { return reinterpret_cast<const T**>(scratch_ + at_.runs); }
  float* scaled_query(Index query) const { return scratch_ + at_.queries + query * head_dim_; }

  // The sums for kChunk dimensions, of this query and those after it.
  auto mixes(Index query, Index dimension) const {
    return reinterpret_cast<Floats(*)[kTileVectors]>(scratch_ + at_.mixes + dimension * count_) + query;
  }

  float* head_in(const View& view, Index query) const {
    return row_of(view, first_row_ + query / group_) + (head_ * group_ + query % group_) * head_dim_;
  }

  void find_stretches() {
    for (Index row = 0; row < count_ / group_; ++row) {
      Sight sight = sight_of(op_, first_row_ + row);
      stretches_[row] = {sight.begin - origin_, sight.turn - origin_, sight.end - origin_};
    }
    for (Index tile = 0; tile < min(tiles_.count, kBundleQueries); ++tile) {
      Index first = tiles_.begin(tile);
      Stretch& common = common_[tile] = stretch(first);
      for (Index query = first + 1; query < first + tiles_.size(tile); ++query) {
        common.begin = max(common.begin, stretch(query).begin);
        common.turn = min(common.turn, stretch(query).turn);
      }
    }
  }

  void read_queries() {
    float scale = op_.scale ? op_.scale : 1 / __builtin_sqrtf(head_dim_);
    for (Index query = 0; query < count_; ++query) {
      const float* source = head_in(op_.queries, query);
      for (Index i = 0; i < head_dim_; i += kLanes) {
        save(scaled_query(query) + i, load(source + i, head_dim_ - i) * scale, head_dim_ - i);
      }
    }
  }

  // Runs past the context's end repeat its last one, since the table may hold anything there.
  Index slot_at(const int32_t* table, Index origin, Index run, Index last) const {
    return slot_of(op_.cache, table, min(origin + run * kLanes, last));
  }

  // Where each run starts, in the order of reading: all keys, all values, and the next task's first keys.
  void find_runs(Share next) {
    for (Index run = 0; run < at_.side_runs; ++run) {
      Index slot = slot_at(table_, origin_, run, origin_ + longest_ - 1);
      runs()[run] = run_of<T>(op_.cache, kKeys, head_, slot);
      runs()[at_.side_runs + run] = run_of<T>(op_.cache, kValues, head_, slot);
    }
    for (Index run = 0, row = next.bundle.first_row; run < (kWindowsAhead + 1) * window_ * kTileVectors; ++run) {
      Index slot = slot_at(table_of(op_.rows, row), origin_of(next.bundle), run, next.bundle.reach - 1);
      runs()[2 * at_.side_runs + run] = run_of<T>(op_.cache, kKeys, next.head, slot);
    }
  }

  // Blocks that split a run are first copied into the layout that whole runs have.
  const T* gather(Side side, Index start, int run) const {
    T* target = reinterpret_cast<T*>(scratch_ + at_.gathered) + run * kLanes * head_dim_;
    for (Index lane = 0; lane < min<Index>(kLanes, longest_ - start); ++lane) {
      Index slot = slot_of(op_.cache, table_, origin_ + start + lane), from = slot % kLanes;
      const T* source = run_of<T>(op_.cache, side, head_, slot);
      if (side == kValues) {
        memcpy(target + lane * head_dim_, source + from * head_dim_, head_dim_ * sizeof(T));
      } else {
        for (Index i = 0; i < head_dim_; ++i) target[key_offset<T>(lane, i)] = source[key_offset<T>(from, i)];
      }
    }
    return target;
  }

  Chunk<T> chunk_at(Side side, Index start) const {
    Index first = side * at_.side_runs + start / kLanes;
    uint32_t number = first / kTileVectors, window = window_;
    Index ahead = (number / window + kWindowsAhead) * window * kTileVectors + number % window;
    Chunk<T> chunk{{}, fetcher_};
    for (int run = 0; run < kTileVectors; ++run) {
      chunk.runs[run] = whole_runs_ ? runs()[first + run] : gather(side, start + run * kLanes, run);
      chunk.ahead.runs[run] = runs()[ahead + run * window];
    }
    return chunk;
  }

  void score(Index start) {
    Chunk<T> keys = chunk_at(kKeys, start);
    for (Index tile = 0; tile < tiles_.count; ++tile) {
      Index query = tiles_.begin(tile);
      with_constant<kTileQueries>(tiles_.size(tile), [&]<int R> {
        score_tile<R>(scaled_query(query), head_dim_, keys, scores(query) + start, at_.score_stride);
      });
    }
  }

  // Places rise and are never before their positions, so no score is overwritten before it is read.
  void straighten(Index query) {
    const Sight sight = sight_of(op_, first_row_ + query / group_);
    float* own = scores(query);
    for (Index i = sight.turn; i < sight.end; ++i) own[i - origin_] = own[sight.place(i) - origin_];
  }

  void mix(Index start) {
    Chunk<T> values = chunk_at(kValues, start);
    for (Index tile = 0; tile < tiles_.count; ++tile) {
      for (Index dimension = 0; dimension < head_dim_; dimension += kChunk) mix(values, start, tile, dimension);
    }
  }

  // The queries go together through what all of them see, and alone before and after it, so none reads a masked slot.
  void mix(Chunk<T>& values, Index start, Index tile, Index dimension) {
    auto in_chunk = [&](Index position) { return max<Index>(0, min(kChunk, position - start)); };
    auto alone = [&](Index query, Index begin, Index end) {
      if (begin >= end) return;
      mix_tile<1>(scores(query) + start, 0, values, {begin, end, dimension, head_dim_}, mixes(query, dimension));
    };
    Index first = tiles_.begin(tile), last = first + tiles_.size(tile) - 1;
    const Stretch& common = common_[min(tile, kBundleQueries - 1)];
    Index begin = in_chunk(common.begin), end = max(begin, in_chunk(common.turn));
    for (Index query = first; begin > 0 && query <= last; ++query) {
      alone(query, in_chunk(stretch(query).begin), min(begin, in_chunk(stretch(query).turn)));
    }
    with_constant<kTileQueries>(tiles_.size(tile), [&]<int R> {
      mix_tile<R>(scores(first) + start, at_.score_stride, values, {begin, end, dimension, head_dim_},
                  mixes(first, dimension));
    });
    if (end == kChunk) return;
    for (Index query = first; query <= last; ++query) alone(query, end, in_chunk(stretch(query).turn));
  }

  void mix_detour(Index row) {
    if (stretches_[row].turn == stretches_[row].end) return;
    const Sight sight = sight_of(op_, first_row_ + row);
    const Index count = sight.end - sight.turn;
    const T* values[kMostDetour];
    for (Index i = 0; i < count; ++i) {
      values[i] = value_of<T>(op_.cache, head_, slot_of(op_.cache, table_, sight.places[i]));
    }
    for (Index query = row * group_; query < (row + 1) * group_; ++query) {
      for (Index dimension = 0; dimension < head_dim_; dimension += kChunk) {
        mix_scattered(scores(query) + stretches_[row].turn, values, count, dimension, mixes(query, dimension));
      }
    }
  }

  void write_output(Index query) {
    float* out = head_in(op_.out, query);
    float scale = 1 / scratch_[at_.totals + query];
    for (Index dimension = 0; dimension < head_dim_; dimension += kPair) {
      const Floats* parts = *mixes(query, dimension / kChunk * kChunk) + dimension % kChunk / kLanes;
      float pair[kPair];
      for (int lane = 0; lane < kLanes; ++lane) {
        pair[pair_offset<T>(lane, 0)] = parts[0][lane];
        pair[pair_offset<T>(lane, 1)] = parts[1][lane];
      }
      for (Index i = dimension; i < dimension + kPair; i += kLanes)
        save(out + i, load(pair + i - dimension) * scale, head_dim_ - i);
    }
  }

  const Attend& op_;
  const Index head_, head_dim_, group_, first_row_, count_, origin_, straight_, longest_;
  const int32_t* const table_;
  const bool whole_runs_;
  const Pieces tiles_;
  const Index window_;  // in chunks
  const RunFetcher fetcher_;
  const AttentionScratch at_;
  float* const scratch_;
  Stretch stretches_[kBundleQueries];  // by row
  // What all of a tile's queries see at its own places. Only a single row can have more tiles, which are then alike.
  Stretch common_[kBundleQueries];
};

void attend(const Attend& op, Threads& threads) {
  Index group = op.queries.width / op.cache.head_dim / op.cache.heads;
  auto* bundles = reinterpret_cast<Bundle*>(threads.shared_scratch(op.queries.rows * sizeof(Bundle)));
  Index count = find_bundles(op, max<Index>(1, kBundleQueries / group), bundles), floats = 0;
  for (const Bundle* bundle = bundles; bundle < bundles + count; ++bundle) {
    Index length = bundle->reach - origin_of(*bundle);
    floats = max(floats, AttentionScratch(bundle->rows * group, length, op.cache.head_dim).size);
  }
  threads.reserve_own_scratch(floats * sizeof(float));
  with_element(op.cache.format, [&]<class T>(T) {
    in_parallel(threads, op.cache.heads * count, [&op, &threads, bundles, count](Index task, int thread) {
      auto share = [&](Index index) { return Share{bundles[index % count], index / count % op.cache.heads}; };
      AttentionTask<T>(op, share(task), threads.own_scratch(thread)).run(share(task + 1));
    });
  });
}

}  // namespace
}  // namespace forerun
