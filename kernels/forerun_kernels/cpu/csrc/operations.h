// What the code for one instruction set shares with the rest of the extension.
//
// Only data, declarations and static functions belong here. The linker keeps one copy of any other inline function,
// and it could be the copy compiled for AVX-512.
#pragma once

#include <stdint.h>

namespace forerun {

using Index = int64_t;

// In an index buffer that allows it: no row, or no slot.
constexpr int32_t kNone = -1;

// E2M1 comes with a scale for every 16 inputs or for every 32.
enum class Format { bfloat16, float16, float32, int8, int4, e4m3, e2m1_16, e2m1_32 };

// A float32 matrix with contiguous columns.
struct View {
  float* data;
  Index rows, width, stride;
};

// Weights in panels of adjacent outputs, each stored in the order it is read, then the bias, and then the row
// scales of minifloats.
struct Matrix {
  Format format;
  Index outputs, inputs, group_size;
  Index panels, panel_bytes;
  Index planes, plane_bytes;  // streams that are read side by side, each with its part of every panel
  Index bytes;
  char* data;
};

// Row-major weights. Quantized ones have scales and zeros, and minifloats have scales and row scales.
struct Unpacked {
  const void* weights;
  const void* scales;
  const uint8_t* zeros;
  const float* row_scales;
  const float* bias;
};

// For each column of a matrix that is being rounded, its input and what its error costs. Either may be null.
struct Columns {
  const int32_t* order;
  const float* importance;
};

struct Cache {
  Format format;
  Index blocks, block_size, heads, head_dim;
  char* data;
};

constexpr int kMostDetour = 32;

// The places in the block table of a row's last `length` positions. Each earlier position is its own place.
struct Detour {
  int32_t length, places[kMostDetour];
};

struct Rows {
  const int32_t* positions;
  const int32_t* sequences;
  const int32_t* tables;
  Index table_count, table_width;
  const Detour* detours;  // or null
};

static inline Index detour_length(const Rows& rows, Index row) { return rows.detours ? rows.detours[row].length : 0; }

static inline Index own_place(const Rows& rows, Index row) {
  Index length = detour_length(rows, row);
  return length ? rows.detours[row].places[length - 1] : rows.positions[row];
}

struct Embed {
  Matrix table;
  const int32_t* tokens;
  View out;
};

// A row is one or more runs of `width`, each normalized by itself.
struct RmsNorm {
  View x;
  const float* weight;
  Index width;
  float eps;
  View out;
};

struct Linear {
  View x;
  const int32_t* order;  // the column of x that each of the matrix's inputs takes, or null for its own
  Matrix matrix;
  View out;
  int add;
};

struct Rotate {
  View x;
  const int32_t* positions;
  View cos_sin;
  Index head_dim;
};

struct Store {
  View keys, values;
  Cache cache;
  Rows rows;
};

struct Move {
  Cache cache;
  const int32_t *sources, *targets;  // slots, up to the first source that is kNone
  Index count;
};

struct Attend {
  View queries;
  Cache cache;
  Rows rows;
  View out;
  Index window;
  float scale;         // 0 for the reciprocal of the square root of head_dim
  const float* sinks;  // or null
};

struct Activation {
  enum class Kind { silu, gelu, sigmoid, clamped } kind;
  float alpha, limit;
};

// A gate of one column serves the whole row.
struct Glu {
  View gate, up, out;
  Activation activation;
};

// The matrices of each list agree in all but their data.
struct Experts {
  const Matrix *gate_ups, *downs;
  Index count;
};

struct Routing {
  Index top_k;
  int renormalize;
  const float* scales;  // or null
};

struct MixExperts {
  View x, logits;
  Routing routing;
  Experts experts;
  Activation activation;
  View out;
};

struct Run {
  int32_t first, rows, source;
};

constexpr int kSavesPerRow = 2;

struct Runs {
  const Run* table;
  Index count;
  const int32_t* saves;  // [rows][kSavesPerRow]
  const int32_t* skips;  // for each row, the rows between it and its parent, or kNone to leave it out; or null
};

static inline Index skip_of(const Runs& runs, Index row) { return runs.skips ? runs.skips[row] : 0; }

constexpr int kMostTaps = 8;

struct Convolve {
  View x, weight;
  float* states;
  Index slots;
  Runs runs;
  View out;
};

struct DeltaRule {
  View queries, keys, values, decays, strengths;
  const float *rates, *decay_bias;
  float* states;
  Index slots, heads, key_dim, value_dim;
  Runs runs;
  View out;  // with null data, only the states advance
};

struct Scale {
  View x;
  float factor;
  View out;
  int add;
};

struct SoftCap {
  View x;
  float cap;
};

struct TakeRows {
  View x;
  const int32_t* index;
  View out;
};

struct PutRows {
  View x;
  const int32_t* index;
  View out;
};

// Steps 1 to 3 of the sampler's definition. Any pointer may be null.
struct Adjustments {
  Index vocab;
  const float* bias;
  const int32_t* history;
  const int32_t* mask;
  float repetition_penalty, presence_penalty, frequency_penalty;
};

// The tokens from `begin` to `end` in a race for the best noisy score.
struct Heat {
  const float* logits;
  Index begin, end;
  float floor, largest, temperature;
  uint64_t key;
  float bar;
};

class Threads {
 public:
  using Task = void (*)(const void* context, Index task, int thread);

  virtual int count() const = 0;
  virtual void run(Index tasks, Task task, const void* context) = 0;
  // Both kinds of scratch memory are aligned to a cache line, and last until the next request for that kind.
  virtual char* shared_scratch(Index bytes) = 0;
  virtual void reserve_own_scratch(Index bytes) = 0;
  virtual char* own_scratch(int thread) = 0;

 protected:
  ~Threads() = default;
};

// Calls body(task, thread) for every task.
template <class Body>
static void in_parallel(Threads& threads, Index tasks, const Body& body) {
  auto call = [](const void* context, Index task, int thread) { (*static_cast<const Body*>(context))(task, thread); };
  threads.run(tasks, call, &body);
}

struct KernelSet {
  Matrix (*lay_out)(Format, Index outputs, Index inputs, Index group_size);
  void (*pack)(const Unpacked&, const Matrix&, Threads&);
  void (*quantize)(const Matrix& source, const Columns&, const Matrix& target, Threads&);
  Index (*cache_bytes)(const Cache&);

  void (*embed)(const Embed&, Threads&);
  void (*rms_norm)(const RmsNorm&, Threads&);
  void (*linear)(const Linear&, Threads&);
  void (*rotate)(const Rotate&, Threads&);
  void (*store)(const Store&, Threads&);
  void (*move)(const Move&, Threads&);
  void (*attend)(const Attend&, Threads&);
  void (*glu)(const Glu&, Threads&);
  void (*mix_experts)(const MixExperts&, Threads&);
  void (*convolve)(const Convolve&, Threads&);
  void (*delta_rule)(const DeltaRule&, Threads&);
  void (*scale)(const Scale&, Threads&);
  void (*soft_cap)(const SoftCap&, Threads&);
  void (*take_rows)(const TakeRows&, Threads&);
  void (*put_rows)(const PutRows&, Threads&);

  float (*largest)(const float* logits, Index count);
  void (*adjust)(const float* logits, const Adjustments&, float* out);
  void (*class_maxima)(const float* logits, Index count, Index classes, float* out);
  double (*mass)(const float* logits, Index count, float floor, float largest, float sharpness);
  Index (*collect)(const float* logits, Index count, float floor, int32_t* tokens);
  Index (*contenders)(const Heat&, int32_t* tokens);

  void (*read)(const char* data, Index bytes, int streams, Threads&);
};

extern const KernelSet amx_kernels, avx512_bf16_kernels, avx512_vnni_kernels, avx_vnni_kernels, avx2_kernels,
    portable_kernels, amx_twin_kernels;

// SplitMix64, as in kernels/forerun_kernels/sampling.py.
constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;

// The 32 random bits of a token, or of a vector of tokens.
template <class Word>
static inline Word noise_bits(uint64_t key, Word token) {
  Word word = key + kGolden * (token + 1);
  word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9;
  word = (word ^ word >> 27) * 0x94D049BB133111EB;
  return (word ^ word >> 31) >> 32;
}

}  // namespace forerun
