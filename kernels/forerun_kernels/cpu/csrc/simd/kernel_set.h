// The kernels, built from what the including file has defined:
//
//   kPanelVectors, kDenseTileRows, kQuantizedTileRows, kE4m3TileRows, kTileQueries   register tiles
//   kPlanar                                                                          the layout, as in panel.h
//   fma, set_lanes, widen_half, narrow_half, upper_halves, widen_bytes               vector primitives
//   e2m1_integers   turns each byte's E2M1 code into twice its value, plus 12
//   CodeDot<Bits>   `add` multiplies each lane's four codes, less kOffset, by four signed bytes, and `total` turns
//                   one strip of such additions into a sum for each lane. With kShortSums, `add` sums in 16 bits.
//
// With FORERUN_FIXED_POINT, bfloat16 weights go through fixed.h, which needs widen_byte_words, nearest_shorts and
// dot_shorts. With AVX-512 BF16, bfloat16 and E4M3 weights need narrow_pairs, dot_pairs and widen_e4m3. Without it,
// E4M3 weights need dot_floats.
#pragma once

#include "activations.h"
#include "attention.h"
#include "bandwidth.h"
#include "convolution.h"
#include "delta_rule.h"
#include "experts.h"
#include "linear.h"
#include "logits.h"
#include "packing.h"
#include "quantize.h"
#include "rowwise.h"

namespace forerun {
namespace {

constexpr KernelSet kKernelSet = {
    .lay_out = lay_out,
    .pack = pack,
    .quantize = quantize,
    .cache_bytes = cache_bytes,
    .embed = embed,
    .rms_norm = rms_norm,
    .linear = linear,
    .rotate = rotate,
    .store = store,
    .move = move,
    .attend = attend,
    .glu = glu,
    .mix_experts = mix_experts,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .scale = scale,
    .soft_cap = soft_cap,
    .take_rows = take_rows,
    .put_rows = put_rows,
    .largest = largest,
    .adjust = adjust,
    .class_maxima = class_maxima,
    .mass = mass,
    .collect = collect,
    .contenders = contenders,
    .read = read,
};

}  // namespace
}  // namespace forerun
