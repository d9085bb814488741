"""Inputs for the kernels, and calls that return their results."""

from dataclasses import replace

import torch
from torch.nn.functional import gelu, silu

from forerun_kernels.protocol import Activation, Minifloats, Quantized, Rows

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
FP8 = torch.float8_e4m3fn
CACHES = [*FLOATS, FP8]
FORMATS = [*FLOATS, (8, 64), (8, 128), (4, 32), (4, 96), (4, 128)]
MINIFLOATS = [("e4m3", 32), ("e4m3", 128), ("e4m3", 384), ("e4m3", 4096), ("e2m1", 16), ("e2m1", 32)]
ACTIVATIONS = [Activation("silu"), Activation("gelu"), Activation("sigmoid"), Activation("clamped", 1.702, 1.5)]

# The instruction sets that hold bfloat16 weights in fixed point, and those that multiply on tiles.
FIXED_POINT = ("avx512_vnni", "avx_vnni", "avx2")
TILED = ("amx", "amx_twin")


def is_among(kernels, instruction_sets):
    return getattr(kernels, "isa", None) in instruction_sets


def rounds_attention(kernels, dtype, head_dim):
    """Whether queries and the softmax's weights are rounded to the cache's dtype."""
    return is_among(kernels, TILED) and dtype == torch.bfloat16 and head_dim % 32 == 0


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32)


def strided(values):
    """A copy that is a column slice of a wider buffer of NaNs."""
    buffer = torch.full((len(values), values.shape[1] + 5), torch.nan)
    buffer[:, 3:-2] = values
    return buffer[:, 3:-2]


def blank(rows, width):
    return strided(torch.full((rows, width), torch.nan))


def stayed_inside(tensor):
    """Whether the buffer round a `strided` tensor is untouched."""
    return bool(tensor._base[:, :3].isnan().all() and tensor._base[:, -2:].isnan().all())


def same_bits(first, second):
    return torch.equal(first.contiguous().view(torch.int32), second.contiguous().view(torch.int32))


def random_weight(outputs, inputs, form):
    """A weight for `pack`, in a dtype or as (bits or minifloat, group size), and the values that it stands for."""
    if isinstance(form, torch.dtype):
        weight = (torch.randn(outputs, inputs) * inputs**-0.5).to(form)
        return weight, weight.double()
    if isinstance(form[0], str):
        return _random_minifloats(outputs, inputs, *form)
    bits, group_size = form
    groups = -(-inputs // group_size)
    codes = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8)
    zeros = torch.randint(2**bits, (outputs, groups), dtype=torch.uint8)
    scales = ((torch.rand(outputs, groups) + 0.5) * inputs**-0.5 / 2**bits).half()
    group = torch.arange(inputs) // group_size
    values = (codes.double() - zeros[:, group]) * scales[:, group]
    return Quantized(codes, scales, zeros, bits, group_size), values


def minifloat_values(kind):
    """What each code stands for, from its sign, exponent and mantissa. E4M3's two NaNs come out as ±480."""
    exponent_bits, mantissa_bits = int(kind[1]), int(kind[3])
    codes = torch.arange(2 ** (exponent_bits + mantissa_bits))
    exponents, fractions = codes >> mantissa_bits, codes % 2**mantissa_bits / 2**mantissa_bits
    sizes = (fractions + (exponents > 0)).double() * 2.0 ** (exponents.clamp(min=1) + 1 - 2 ** (exponent_bits - 1))
    return torch.cat([sizes, -sizes])


def _random_minifloats(outputs, inputs, kind, group_size):
    table = minifloat_values(kind)
    bits, dtype = (8, torch.float32) if kind == "e4m3" else (4, torch.bfloat16)
    codes = torch.randint(len(table), (outputs, inputs))
    codes[table[codes].abs() > 448] = 0
    scales = (torch.rand(outputs, -(-inputs // group_size)) + 0.5).to(dtype)
    row_scales = (torch.rand(outputs) + 0.5) * inputs**-0.5 / float(table.std())
    values = table[codes] * scales[:, torch.arange(inputs) // group_size] * row_scales[:, None]
    return Minifloats(codes.byte(), scales, row_scales, bits, group_size), values


def ordered_weight(outputs, inputs, form):
    """The same for a quantized weight whose columns are shuffled, and padded here and there with zero weights."""
    weight, columns = random_weight(outputs, inputs + 9, form)
    places = torch.randperm(inputs + 9)
    padding, order = places >= inputs, places % inputs
    weight.codes[:, padding] = weight.zeros[:, padding.nonzero()[:, 0] // weight.group_size]
    return replace(weight, order=order.int()), columns[:, places.argsort()[:inputs]]


def gated(gate, up, activation):
    """`glu` in stock torch."""
    kind, alpha, limit = activation
    if kind == "clamped":
        gate = gate.clamp(max=limit)
        return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)
    return up * {"silu": silu(gate), "gelu": gelu(gate, approximate="tanh"), "sigmoid": gate.sigmoid()}[kind]


def linear(kernels, x, matrix):
    out = blank(len(x), matrix.outputs)
    kernels.linear(x, matrix, out)
    return out


def unpacked(kernels, matrix):
    out = blank(matrix.outputs, matrix.inputs)
    kernels.embed(matrix, ints(range(matrix.outputs)), out)
    assert stayed_inside(out)
    return out


class Paged:
    """Sequences of keys and values in shuffled blocks of a cache whose every other slot holds NaN."""

    def __init__(self, kernels, keys, values, block_size, kv_heads, dtype):
        self.kernels = kernels
        width, per_sequence = keys[0].shape[1], max(map(len, keys)) // block_size + 2
        blocks = per_sequence * len(keys)
        self.cache = kernels.new_cache(blocks, block_size, kv_heads, width // kv_heads, dtype)
        self.tables = ints(torch.randperm(blocks).view(len(keys), -1))
        slots = per_sequence * block_size
        for sequence, pair in enumerate(zip(keys, values, strict=True)):
            kernels.store(blank(slots, width), blank(slots, width), self.cache, self.rows([(sequence, 0, slots)]))
            kernels.store(*map(strided, pair), self.cache, self.rows([(sequence, 0, len(pair[0]))]))
            self.tables[sequence, -(-len(pair[0]) // block_size) :] = 2**30

    def rows(self, spans):
        places = [(position, sequence) for sequence, start, end in spans for position in range(start, end)]
        return Rows(*map(ints, zip(*places, strict=True)), self.tables)

    def attend(self, queries, spans, window=0, **softmax):
        """Attention for each (sequence, start, end), where queries[sequence] has a row for each position."""
        batch = strided(torch.cat([queries[sequence][start:end] for sequence, start, end in spans]))
        out = blank(*batch.shape)
        self.kernels.attend(batch, self.cache, self.rows(spans), out, window, **softmax)
        assert stayed_inside(out)
        return out
