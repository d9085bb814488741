"""From 16-bit words of codes to bfloat16, exactly, and with no conversion: bits move to where a float has them."""

import triton
import triton.language as tl

from forerun_kernels.gpu.arithmetic import add_halves, insert_bits, multiply_halves

# bfloat16's bits for 128 and 2,048, beside which the mantissa's last bit is worth 1 and 16.
_ONES = tl.constexpr(0x4300)
_SIXTEENS = tl.constexpr(0x4500)
_JUST_OVER = tl.constexpr(0x7B10)  # 1.125 * 2 ** 119


@triton.jit
def levels(words: tl.tensor, zeros: tl.tensor, INDEX: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """The integer code at `INDEX` of each word, less its zero point. 8 bits go as two nibbles, to fit a mantissa."""
    result = _nibbles(words, zeros, INDEX * BITS, _ONES)
    if BITS == 8:
        result = add_halves(result, _nibbles(words, zeros >> 4, INDEX * BITS + 4, _SIXTEENS))
    return result


@triton.jit
def minifloats(words: tl.tensor, INDEX: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """The value of the finite E4M3 or E2M1 code at `INDEX` of each word.

    Its exponent and mantissa move to where bfloat16's meet, and a power of two makes up the difference of the
    exponents' biases. That is right for subnormals too.
    """
    EXPONENT: tl.constexpr = 4 if BITS == 8 else 2
    LOWEST: tl.constexpr = 8 + EXPONENT - BITS
    signs = insert_bits(tl.zeros_like(words), words, 16 - BITS * (INDEX + 1), 0x8000)
    tiny = insert_bits(signs, words, LOWEST - BITS * INDEX, 2 ** (BITS - 1) - 1 << LOWEST)
    return multiply_halves(tiny.to(tl.bfloat16, bitcast=True), _filled(words, 255 - 2 ** (EXPONENT - 1) << 7))


@triton.jit
def from_e4m3(codes: tl.tensor, MAY_BE_NAN: tl.constexpr) -> tl.tensor:
    """Of uint8."""
    values = minifloats(codes.to(tl.int16), 0, 8)
    if MAY_BE_NAN:  # its code came out as 480, which alone overflows here, and infinity times zero is NaN
        swollen = multiply_halves(values, _filled(values, _JUST_OVER))
        values = add_halves(values, multiply_halves(swollen, _filled(values, 0)))
    return values


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    """uint8, rounded to the nearest even. Adding 2 ** 14 leaves a subnormal's code in the lowest bits."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits - (127 - 7 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
    code = tl.where(size < 2.0**-6, (size + 2.0**14).to(tl.int32, bitcast=True) & 15, normal)
    return tl.where(tl.abs(x) < float("inf"), code | x.to(tl.int32, bitcast=True) >> 24 & 0x80, 0x7F).to(tl.uint8)


@triton.jit
def scale_and_zero(word: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32), word >> 16


@triton.jit
def _nibbles(words: tl.tensor, zeros: tl.tensor, AT: tl.constexpr, BASE: tl.constexpr) -> tl.tensor:
    raised = insert_bits(tl.full(words.shape, BASE, tl.int16), words, -AT, 15)
    negated = (zeros & 15 | BASE | 0x8000).to(tl.int16)
    return add_halves(raised.to(tl.bfloat16, bitcast=True), negated.to(tl.bfloat16, bitcast=True))


@triton.jit
def _filled(like: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return tl.full(like.shape, BITS, tl.int16).to(tl.bfloat16, bitcast=True)
