"""The operations that Triton's interpreter lacks or gets wrong, each with a stand-in for it."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest, ties to even. The interpreter's own cast to bfloat16 does not."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        upper = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        rounded = upper.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = x.to(DTYPE)
    return rounded


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """total + left @ right. The interpreter's own product depends on a row's place, and misreads bfloat16."""
    if INTERPRETED:
        total += tl.sum(left.to(tl.float32)[:, :, None] * right.to(tl.float32)[None, :, :], 1)
    else:
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def add_halves(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """In bfloat16, of which one instruction takes two."""
    return narrow(_widen(left) + _widen(right), tl.bfloat16) if INTERPRETED else left + right


@triton.jit
def multiply_halves(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return narrow(_widen(left) * _widen(right), tl.bfloat16) if INTERPRETED else left * right


@triton.jit
def insert_bits(base: tl.tensor, words: tl.tensor, SHIFT: tl.constexpr, MASK: tl.constexpr) -> tl.tensor:
    """base | (words << SHIFT & MASK) in 16 bits, where a negative shift goes right and the mask takes no new bit.

    Two words share each instruction. Left to itself, the compiler takes them apart, at four times the cost.
    """
    if INTERPRETED:
        result = base | (words.to(tl.int32) << 16 >> 16 - SHIFT & MASK).to(tl.int16)
    else:
        result = tl.inline_asm_elementwise(_inserting(SHIFT, MASK), "=r,r,r", [base, words], tl.int16, True, 2)
    return result


@triton.jit
def computed_once(x: tl.tensor) -> tl.tensor:
    """Of bfloat16. Otherwise each warp that multiplies by x repeats the work that leads to it."""
    if not INTERPRETED:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.bfloat16, False, 2)
    return x


@triton.constexpr_function
def _inserting(shift: int, mask: int) -> str:
    assert mask & ~(0xFFFF << 16 >> 16 - shift) == 0, "the mask would take bits of the neighbouring word"
    move = f"{'shl.b32' if shift > 0 else 'shr.u32'} moved, $2, {abs(shift)};"
    return f"{{ .reg .b32 moved; {move} lop3.b32 $0, moved, {mask * 0x10001:#x}, $1, {0xF0 & 0xCC | 0xAA}; }}"


@triton.jit
def _widen(x: tl.tensor) -> tl.tensor:
    """The interpreter's own cast loses subnormals."""
    return (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
