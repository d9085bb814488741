// Attention on tiles, for a bfloat16 cache. Queries and the softmax's weights are rounded to bfloat16.
//
// The context goes by in sections at fixed positions, with a running maximum for each query. A position therefore has
// the same place in the same sums whatever the bundle, and one that is masked adds an exact zero.
//
// A tree's detours are scored first, where their keys lie. A strip of values that holds part of a row's detour is
// multiplied once more for that row, with zeros for the weights of the others.
#pragma once

#include "../simd/attention.h"
#include "blocks.h"

namespace forerun {
namespace {

constexpr Index kSection = 256;
constexpr Index kSectionStrips = kSection / kStrip;
constexpr Index kBlockQueries = 2 * kTileHeight;
// They share the cost of pairing up the values.
constexpr Index kTiledBundleQueries = 2 * kBlockQueries;
constexpr Index kLargestHead = 512;

bool fits_tiles(const Cache& cache) {
  return cache.format == Format::bfloat16 && cache.head_dim % kStrip == 0 && cache.head_dim <= kLargestHead;
}

// A query's softmax so far: its weights are relative to `top`, and `decay` brings earlier sections' sums down to it.
struct RunningSoftmax {
  Floats total;
  float top, decay;
};

// A task's arrays. A head's dimensions are `parts` strips, or as many panels.
struct TiledScratch {
  // The spare vector keeps the rows out of each other's cache sets.
  using Scores = float[kSection + kLanes];
  using ValuePanel = Words[kSection / 2][kPanelVectors];

  Bfloat16Inputs* queries;                   // [parts][count]
  RunningSoftmax* softmax;                   // [count]
  Floats (*outputs)[kPanelVectors];          // [count][parts]
  Scores* scores;                            // [kBlockQueries]
  Bfloat16Inputs (*weights)[kBlockQueries];  // [kSectionStrips]
  ValuePanel* values;                        // [parts]
  Floats (*mixes)[kPanelVectors];            // [kBlockQueries][parts]
  Bfloat16* keys;                            // a section's, where blocks split runs
  float (*detour_scores)[kMostDetour];       // [count]
  uintptr_t end;

  TiledScratch(uintptr_t start, Index count, Index parts) : end(start) {
    auto place = [this]<class T>(T*& array, Index size) {
      array = reinterpret_cast<T*>(end);
      end += size * sizeof(T);
    };
    place(queries, parts * count);
    place(softmax, count);
    place(outputs, count * parts);
    place(scores, kBlockQueries);
    place(weights, kSectionStrips);
    place(values, parts);
    place(mixes, kBlockQueries * parts);
    place(keys, kSection * parts * kStrip);
    place(detour_scores, count);
  }
};

// The places that some row of a bundle reads, in one KV head.
struct Context {
  const Cache& cache;
  const int32_t* table;
  Index head, begin, straight, end;

  Context(const Attend& op, Share share)
      : cache(op.cache),
        table(table_of(op.rows, share.bundle.first_row)),
        head(share.head),
        begin(share.bundle.begin),
        straight(share.bundle.straight),
        end(share.bundle.reach) {}

  Index first_strip() const { return begin / kStrip * kStrip; }
  bool holds(Index position) const { return position >= begin && position < straight; }
  // A position outside gives the nearest within, since the table may hold anything there.
  Index slot(Index position) const { return slot_of(cache, table, max(begin, min(position, end - 1))); }
  const Bfloat16* run(Side side, Index slot) const { return run_of<Bfloat16>(cache, side, head, slot); }

  void fetch_run(Side side, Index position) const {
    if (position < end) prefetch_far(run(side, slot(position)), kLanes * cache.head_dim * sizeof(Bfloat16));
  }
};

class TiledAttentionTask {
 public:
  // `next` is what this thread will probably work on afterwards.
  TiledAttentionTask(const Attend& op, Share share, Share next, char* scratch)
      : op_(op),
        context_(op, share),
        next_(op, next),
        head_dim_(op.cache.head_dim),
        parts_(head_dim_ / kStrip),
        group_(op.queries.width / head_dim_ / op.cache.heads),
        first_row_(share.bundle.first_row),
        count_(share.bundle.rows * group_),
        end_(share.bundle.end),
        whole_runs_(op.cache.block_size % kLanes == 0),
        tiles_(count_),
        at_(uintptr_t(scratch), count_, parts_) {}

  // Returns whether every output is finite.
  bool run() {
    configure_tiles(tiles_.height, sizeof(Bfloat16Inputs));
    read_queries();
    find_sights();
    if (first_turn_ < end_) {
      sweep(first_turn_, context_.end, [&]<int Tiles>(Index tile) { score_detours<Tiles>(tile); });
    }
    sweep(context_.begin, end_, [&]<int Tiles>(Index tile) { add_section<Tiles>(tile); });
    Floats spoiled{};
    for (Index query = 0; query < count_; ++query) spoiled += write_output(query);
    return sum_of(spoiled) == 0;
  }

 private:
  Index head_of(Index query) const { return context_.head * group_ + query % group_; }

  float* head_in(const View& view, Index query) const {
    return row_of(view, first_row_ + query / group_) + head_of(query) * head_dim_;
  }

  const Sight& sight(Index query) const { return sights_[uint32_t(query) / uint32_t(group_)]; }

  void find_sights() {
    first_turn_ = end_;
    for (Index row = 0; row < count_ / group_; ++row) {
      const Sight& own = sights_[row] = sight_of(op_, first_row_ + row);
      if (own.turn < own.end) first_turn_ = min(first_turn_, own.turn);
    }
  }

  // Visits each block of queries, for each section of the places from `begin` to `end`.
  template <class Visit>
  void sweep(Index begin, Index end, Visit visit) {
    for (start_ = begin / kStrip * kStrip; start_ < end; start_ += width_) {
      width_ = min(round_up(start_ + 1, kSection), round_up(end, kStrip)) - start_;
      find_keys();
      for (Index tile = 0; tile < tiles_.count; tile += 2) {
        with_constant<2>(tiles_.count - tile, [&]<int Tiles> { visit.template operator()<Tiles>(tile); });
      }
    }
  }

  void read_queries() {
    // Above minus infinity, so that a section which a query does not see leaves its softmax as it is.
    constexpr float kLeastTop = -__FLT_MAX__;
    float scale = op_.scale ? op_.scale : 1 / __builtin_sqrtf(head_dim_);
    for (Index query = 0; query < count_; ++query) {
      const float* x = head_in(op_.queries, query);
      for (Index part = 0; part < parts_; ++part, x += kStrip)
        save(at_.queries + part * count_ + query, narrow_pairs(load(x) * scale, load(x + kLanes) * scale));
      at_.softmax[query] = {Floats{}, op_.sinks ? max(op_.sinks[head_of(query)], kLeastTop) : kLeastTop, 1};
    }
    memset(at_.outputs, 0, count_ * head_dim_ * sizeof(float));
  }

  void find_keys() {
    for (Index run = 0; run < width_ / kLanes; ++run) {
      Index position = start_ + run * kLanes;
      keys_[run] = whole_runs_ ? context_.run(kKeys, context_.slot(position)) : gather_keys(position, run);
    }
  }

  const Bfloat16* gather_keys(Index position, Index run) const {
    Bfloat16* target = at_.keys + run * kLanes * head_dim_;
    for (Index lane = 0; lane < kLanes; ++lane) {
      Index slot = context_.slot(position + lane);
      const Bfloat16* source = context_.run(kKeys, slot);
      for (Index i = 0; i < head_dim_; i += 2)
        save(target + key_offset<Bfloat16>(lane, i), load<uint32_t>(source + key_offset<Bfloat16>(slot % kLanes, i)));
    }
    return target;
  }

  // A block's rows of scores, weights and mixes are those of its upper tile, and then those of its lower one.
  struct Queries {
    Index upper, lower, height, first, end;

    Index row_for(Index query) const { return query < upper + height ? query - upper : query - lower + height; }
  };

  Queries block_at(Index tile, Index tiles) const {
    const Index height = tiles_.height, first = tile * height;
    return {tiles_.begin(tile), tiles_.begin(tile + 1), height, first, min(first + tiles * height, count_)};
  }

  template <int Tiles>
  void score(const Queries& block, bool fetch_values) const {
    const Index upper = block.upper, lower = block.lower, height = block.height;
    for (Index run = 0; run < width_ / kLanes; run += 2) {
      Block<Tiles>::zero();
      for (Index part = 0; part < parts_; ++part) {
        const Bfloat16Inputs* x = at_.queries + part * count_;
        Index offset = part * kStrip * kLanes;
        Block<Tiles>::add_strip(x + upper, x + lower, keys_[run] + offset, keys_[run + 1] + offset, kTileRowBytes);
      }
      for (Index i = run; fetch_values && i < run + 2; ++i) context_.fetch_run(kValues, start_ + i * kLanes);
      Block<Tiles>::store(at_.scores[0] + run * kLanes, at_.scores[height] + run * kLanes, sizeof *at_.scores);
    }
  }

  template <int Tiles>
  void score_detours(Index tile) const {
    const Queries block = block_at(tile, Tiles);
    score<Tiles>(block, false);
    for (Index query = block.first; query < block.end; ++query) {
      const Sight& own = sight(query);
      for (Index i = 0; i < own.end - own.turn; ++i) {
        Index at = own.places[i] - start_;
        if (at >= 0 && at < width_) at_.detour_scores[query][i] = at_.scores[block.row_for(query)][at];
      }
    }
  }

  template <int Tiles>
  void add_section(Index tile) {
    const Queries block = block_at(tile, Tiles);
    const Index height = block.height, first = block.first, end = block.end;
    score<Tiles>(block, tile == 0);
    for (Index query = first; query < end; ++query) soften(query, block.row_for(query));
    if (tile == 0) pair_values();
    for (Index part = 0; part < parts_; ++part) {
      Block<Tiles>::zero();
      for (Index strip = 0; strip < width_ / kStrip; ++strip) {
        if (start_ + (strip + 1) * kStrip > first_turn_ && first_turn_ < end_) {
          add_detours<Tiles>(block, part, strip);
          continue;
        }
        const Words* values = at_.values[part][strip * kStrip / 2];
        Block<Tiles>::add_strip(at_.weights[strip], at_.weights[strip] + height, values, values + 1, kPanelRowBytes);
      }
      Block<Tiles>::store(at_.mixes + part, at_.mixes + height * parts_ + part, parts_ * kPanelRowBytes);
    }
    for (Index query = first; query < end; ++query) {
      Floats *outputs = at_.outputs[query * parts_], decay = splat(at_.softmax[query].decay);
      const Floats* mixes = at_.mixes[block.row_for(query) * parts_];
      for (Index v = 0; v < parts_ * kPanelVectors; ++v) outputs[v] = fma(outputs[v], decay, mixes[v]);
    }
  }

  // One strip's products, for the queries whose detours miss it together, and then for each other row alone.
  template <int Tiles>
  void add_detours(const Queries& block, Index part, Index strip) const {
    const Index start = start_ + strip * kStrip;
    const Words* shared = at_.values[part][strip * kStrip / 2];
    auto detoured = [&](Index query) { return max(sight(query).turn, start) < min(sight(query).end, start + kStrip); };
    alignas(kLineBytes) Bfloat16Inputs weights[kBlockQueries] = {};
    auto admit = [&](Index query) { weights[block.row_for(query)] = at_.weights[strip][block.row_for(query)]; };
    auto add = [&](const Words* values) {
      Block<Tiles>::add_strip(weights, weights + block.height, values, values + 1, kPanelRowBytes);
    };
    for (Index query = block.first; query < block.end; ++query) {
      if (!detoured(query)) admit(query);
    }
    add(shared);
    for (Index query = block.first, end; query < block.end; query = end) {
      end = min(round_up(query + 1, group_), block.end);
      if (!detoured(query)) continue;
      memset(weights, 0, sizeof weights);
      for (Index each = query; each < end; ++each) admit(each);
      Words values[kStrip / 2][kPanelVectors];
      memcpy(values, shared, sizeof values);
      const Sight& own = sight(query);
      for (Index i = max(own.turn, start); i < min(own.end, start + kStrip); ++i) {
        const Bfloat16* source = value_of<Bfloat16>(op_.cache, context_.head, context_.slot(own.place(i)));
        Words value = load<Words>(source + part * kStrip);
        Words* step = values[(i - start) / 2];
        step[0] = i % 2 ? (step[0] & 0xFFFF) | value << 16 : upper_halves(step[0]) | (value & 0xFFFF);
        step[1] = i % 2 ? (step[1] & 0xFFFF) | upper_halves(value) : upper_halves(step[1]) | value >> 16;
      }
      add(values[0]);
    }
  }

  // Turns one query's scores into weights.
  void soften(Index query, Index row) const {
    const Sight& own = sight(query);
    const Index width = width_;
    const int32_t begin = own.begin - start_, end = own.end - start_;
    float* scores = at_.scores[row];
    for (Index i = max(own.turn, start_); i < min(own.end, start_ + width); ++i) {
      scores[i - start_] = at_.detour_scores[query][i - own.turn];
    }
    auto hide = [=](Index i) {
      Ints places = lane_numbers() + int32_t(i);
      save(scores + i, places >= begin && places < end ? load(scores + i) : splat(-kInfinity));
    };
    for (Index i = 0; i < min<Index>(begin, width); i += kLanes) hide(i);
    for (Index i = max(end, 0) / kLanes * kLanes; i < width; i += kLanes) hide(i);
    RunningSoftmax& softmax = at_.softmax[query];
    Floats largest = splat(softmax.top), others = largest, total{};
    for (Index i = 0; i < width; i += kStrip) {
      largest = max(load(scores + i), largest);
      others = max(load(scores + i + kLanes), others);
    }
    const float top = max_of(max(largest, others));
    Bfloat16Inputs(*weights)[kBlockQueries] = at_.weights;
    for (Index i = 0; i < width; i += kStrip, ++weights) {
      Floats first = exp(load(scores + i) - top), second = exp(load(scores + i + kLanes) - top);
      total += first + second;
      save(*weights + row, narrow_pairs(first, second));
    }
    Floats decay = exp(splat(softmax.top - top));
    softmax = {fma(softmax.total, decay, total), top, decay[0]};
  }

  // Lays the section's values out as weights are, two positions to a word. A panel's first vector takes the even
  // dimensions. Positions outside the context may hold NaN, and become zeros.
  void pair_values() const {
    static constexpr Bfloat16 kZeros[kLargestHead] = {};
    const Index parts = parts_;
    TiledScratch::ValuePanel* const panels = at_.values;
    for (Index first = 0; first < width_; first += kLanes) {
      const Index later = start_ + width_ + first;
      later < context_.end ? context_.fetch_run(kKeys, later) : next_.fetch_run(kKeys, next_.first_strip() + first);
      const Bfloat16* const run = context_.run(kValues, context_.slot(start_ + first));
      auto value = [&](Index lane) {
        if (!context_.holds(start_ + first + lane)) return +kZeros;
        if (whole_runs_) return run + lane * head_dim_;
        Index slot = context_.slot(start_ + first + lane);
        return context_.run(kValues, slot) + slot % kLanes * head_dim_;
      };
      for (Index lane = 0; lane < kLanes; lane += 2) {
        const Bfloat16 *even = value(lane), *odd = value(lane + 1);
        for (Index part = 0; part < parts; ++part) {
          Words low = load<Words>(even + part * kStrip), high = load<Words>(odd + part * kStrip);
          Words* step = panels[part][(first + lane) / 2];
          step[0] = (low & 0xFFFF) | high << 16;
          step[1] = low >> 16 | upper_halves(high);
        }
      }
    }
  }

  // Returns zeros, or NaN in some lane if the output is not finite.
  Floats write_output(Index query) const {
    const RunningSoftmax& softmax = at_.softmax[query];
    float total = sum_of(softmax.total), *out = head_in(op_.out, query);
    if (op_.sinks) total += exp(splat(op_.sinks[head_of(query)] - softmax.top))[0];
    Floats spoiled{};
    for (Index part = 0; part < parts_; ++part, out += kStrip) {
      const Floats* sums = at_.outputs[query * parts_ + part];
      // Adding zero drops a zero's sign, which masked positions can change.
      Floats even = sums[0] * (1 / total) + 0.f, odd = sums[1] * (1 / total) + 0.f;
      using Pairs = Vector<uint64_t>;
      save(out, convert<Pairs>(Words(even)) | convert<Pairs>(Words(odd)) << 32);
      spoiled += (even - even) + (odd - odd);
    }
    return spoiled;
  }

  const Attend& op_;
  const Context context_, next_;
  const Index head_dim_, parts_, group_, first_row_, count_, end_;
  const bool whole_runs_;
  const RowTiles tiles_;
  const TiledScratch at_;
  Sight sights_[kTiledBundleQueries];  // by row
  Index first_turn_;                   // of any detour, or `end_`
  // The strips of the present section that the context reaches, and their keys.
  Index start_, width_;
  const Bfloat16* keys_[kSection / kLanes];
};

void attend_on_tiles(const Attend& op, Threads& threads) {
  if (!fits_tiles(op.cache)) return attend(op, threads);
  const Index group = op.queries.width / op.cache.head_dim / op.cache.heads;
  const Index most_rows = max<Index>(1, kTiledBundleQueries / group);
  auto* bundles = reinterpret_cast<Bundle*>(threads.shared_scratch(op.queries.rows * sizeof(Bundle)));
  const Index count = find_bundles(op, most_rows, bundles);
  threads.reserve_own_scratch(TiledScratch(0, most_rows * group, op.cache.head_dim / kStrip).end);
  in_parallel(threads, op.cache.heads * count, [&op, &threads, bundles, count](Index task, int thread) {
    auto share = [&](Index index) { return Share{bundles[index % count], index / count % op.cache.heads}; };
    auto run = [&](Share part) {
      return TiledAttentionTask(op, part, share(task + 1), threads.own_scratch(thread)).run();
    };
    const Share whole = share(task);
    if (run(whole) || whole.bundle.rows == 1) return;
    // A value that is not finite also spoils the bundle's rows that give it a weight of zero. Alone, they never read
    // it.
    for (Index row = 0; row < whole.bundle.rows; ++row) run({bundle_of(op, whole.bundle.first_row + row), whole.head});
  });
}

}  // namespace
}  // namespace forerun
