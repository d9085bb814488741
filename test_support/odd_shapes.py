"""Every kernel at drawn shapes, against the reference. No buffer has a byte to spare, so sanitizers see overruns."""

import random
from functools import partial

import numpy as np
import torch

from forerun_kernels.protocol import Columns, DeltaInputs, Routing, Rows, Runs
from forerun_kernels.reference import ReferenceKernels
from forerun_kernels.sampling import SampleRow, SampleRule
from test_support.kernels import (
    ACTIVATIONS,
    CACHES,
    FIXED_POINT,
    FLOATS,
    FORMATS,
    MINIFLOATS,
    ints,
    is_among,
    ordered_weight,
    random_weight,
    rounds_attention,
)


def check_odd_shapes(kernels, seed):
    matrices = partial(_matrices, fixed_point=is_among(kernels, FIXED_POINT))
    close = _rowwise, partial(_attention, tested=kernels), _experts, _convolution, _delta_rule, _sampler
    for calls, tolerance in (matrices, 1e-3), (_minifloats, 1e-3), (_rounding, 0.3), *((each, 1e-4) for each in close):
        results = []
        for each in kernels, ReferenceKernels():
            torch.manual_seed(seed)
            results.append(list(calls(each, random.Random(seed))))
        torch.testing.assert_close(*results, rtol=1e-5, atol=tolerance)


def _size(rng, most):
    """Often beside a multiple of the vectors' and tiles' sizes."""
    beside = rng.choice([4, 8, 16, 24, 32, 64, 128]) * rng.randint(1, 3) + rng.choice([-1, 0, 1])
    return rng.choice([rng.randint(1, 3), rng.randint(1, most), min(beside, most)])


def _matrices(kernels, rng, fixed_point):
    rows, outputs, inputs, form = _size(rng, 40), _size(rng, 100), _size(rng, 400), rng.choice(FORMATS)
    ordered = form not in FLOATS and rng.random() < 0.3
    weight, _ = (ordered_weight if ordered else random_weight)(outputs, inputs, form)
    matrix = kernels.pack(weight, rng.choice([None, torch.randn(outputs)]))
    out = torch.randn(rows, outputs)
    kernels.linear(torch.randint(2, (rows, inputs)) * 254.0 - 127, matrix, out, add=rng.random() < 0.5)  # no rounding
    yield out / 127 if fixed_point and form == torch.bfloat16 else out  # that error grows with the inputs' size
    if not ordered:
        yield _embedded(kernels, matrix, [outputs - 1, *rng.choices(range(outputs), k=rows - 1)])


def _minifloats(kernels, rng):
    rows, outputs, inputs = _size(rng, 40), _size(rng, 100), _size(rng, 600)
    matrix = kernels.pack(random_weight(outputs, inputs, rng.choice(MINIFLOATS))[0], torch.randn(outputs))
    out = torch.randn(rows, outputs)
    kernels.linear(torch.randint(2, (rows, inputs)) * 254.0 - 127, matrix, out, add=rng.random() < 0.5)
    yield out


def _rounding(kernels, rng):
    weight = (torch.rand(_size(rng, 100), _size(rng, 400)) * 2 - 1).to(rng.choice(FLOATS))
    matrix = kernels.quantize(kernels.pack(weight), rng.choice([4, 8]), rng.choice([32, 64, 128]))
    yield _embedded(kernels, matrix, range(len(weight)))
    group = rng.choice([32, 64, 128])
    inputs = group * rng.randint(1, 3)
    order = ints(rng.sample(range(inputs), inputs) + rng.sample(range(inputs), _size(rng, inputs) % inputs + 1))
    source = kernels.pack(torch.rand(_size(rng, 100), inputs) * 2 - 1)
    source = kernels.quantize(source, 8, 64) if rng.random() < 0.5 else source
    out = torch.empty(inputs, source.outputs)
    kernels.linear(
        torch.eye(inputs), kernels.quantize(source, 4, group, Columns(torch.rand(len(order)) + 1, order)), out
    )
    yield out


def _embedded(kernels, matrix, tokens):
    out = torch.empty(len(tokens), matrix.inputs)
    kernels.embed(matrix, ints(tokens), out)
    return out


def _rowwise(kernels, rng):
    rows, heads, head_dim, width = _size(rng, 20), _size(rng, 5), 2 * _size(rng, 50), _size(rng, 300)
    normed, gated, taken = (torch.empty(rows, width) for _ in range(3))
    index, turned = ints(torch.randint(3, (rows,))), torch.randn(rows, heads * head_dim)
    kernels.rms_norm(torch.randn(rows, width), torch.randn(width), 1e-5, normed)
    kernels.glu(torch.randn(rows, rng.choice([1, width])), torch.randn(rows, width), gated, rng.choice(ACTIVATIONS))
    kernels.scale(gated, 0.7, normed, add=True)
    kernels.soft_cap(gated, 2)
    kernels.take_rows(torch.randn(3, width), index, taken)
    kernels.norm_heads(turned, torch.randn(head_dim), 1e-5)
    kernels.rotate(turned, index, torch.randn(3, min(head_dim, 2 * _size(rng, 50))), head_dim)
    kernels.put_rows(torch.randn(2, width), ints([-1, rows - 1]), taken)
    return normed, gated, taken, turned


def _attention(kernels, rng, tested):
    """The sequence ends in the cache's last block, and in its table's last entry."""
    length, block_size, kv_heads, head_dim = _size(rng, 300), _size(rng, 50), _size(rng, 3), 2 * _size(rng, 65)
    blocks, count = -(-length // block_size), _size(rng, 20)
    dtype = rng.choice(CACHES)
    cache = kernels.new_cache(blocks, block_size, kv_heads, head_dim, dtype)
    table = ints([[*rng.sample(range(blocks - 1), blocks - 1), blocks - 1]])

    def rows(positions):
        return Rows(ints(positions), ints([0] * len(positions)), table)

    keys, values = (torch.randn(length, kv_heads * head_dim) for _ in range(2))
    kernels.store(keys, values, cache, rows(range(length)))
    last = range(length)[-count:]
    queries = torch.randn(len(last), _size(rng, 7) * kv_heads * head_dim)
    out = torch.empty_like(queries)
    sinks = rng.choice([None, torch.randn(queries.shape[1] // head_dim)])
    kernels.attend(queries, cache, rows(last), out, rng.choice([0, _size(rng, 300)]), rng.choice([None, 0.1]), sinks)
    yield out / 200 if rounds_attention(tested, dtype, head_dim) else out


def _experts(kernels, rng):
    rows, count, hidden, width = _size(rng, 20), _size(rng, 20), _size(rng, 100), _size(rng, 70)
    gate_ups, downs = (
        [kernels.pack(random_weight(*shape, torch.float32)[0], torch.randn(shape[0])) for _ in range(count)]
        for shape in [(2 * width, hidden), (hidden, width)]
    )
    routing = Routing(min(count, _size(rng, 5)), rng.random() < 0.5, rng.choice([None, torch.rand(count)]))
    x, logits, out = torch.randn(rows, hidden), torch.randn(rows, count), torch.empty(rows, hidden)
    kernels.mix_experts(x, logits, routing, kernels.group_experts(gate_ups, downs), rng.choice(ACTIVATIONS), out)
    yield out


def _two_runs(rng, rows):
    """The second ends in the last row, and saves to the last of three slots."""
    cut, saves = rng.randrange(rows), torch.full((rows, 2), -1)
    saves[rng.randrange(cut, rows), 0], saves[-1, 1] = 1, 2
    return Runs(ints([[0, cut, rng.choice([-1, 0])], [cut, rows - cut, 2]]), ints(saves))


def _convolution(kernels, rng):
    rows, taps, width = _size(rng, 20), rng.randint(2, 8), _size(rng, 700)
    states, out = torch.randn(3, taps - 1, width), torch.empty(rows, width)
    kernels.convolve(torch.randn(rows, width), torch.randn(taps, width), states, _two_runs(rng, rows), out)
    return states, out


def _delta_rule(kernels, rng):
    rows, key_heads, key_dim, value_dim = _size(rng, 10), _size(rng, 2), _size(rng, 70), _size(rng, 130)
    heads = key_heads * _size(rng, 3)
    widths = key_heads * key_dim, key_heads * key_dim, heads * value_dim, heads, heads
    x = DeltaInputs(*(torch.randn(rows, width) for width in widths), torch.rand(heads), torch.randn(heads))
    states, out = torch.randn(3, heads, key_dim, value_dim), torch.empty_like(x.values)
    kernels.delta_rule(x, states, _two_runs(rng, rows), out)
    return states, out


def _sampler(kernels, rng):
    vocab = _size(rng, 700)
    rule = SampleRule(
        vocab,
        temperature=rng.choice([0, 0.8]),
        top_k=rng.choice([0, 3, vocab]),
        top_p=rng.choice([1, 0.9]),
        repetition_penalty=1.2,
        bias=torch.randn(vocab).numpy(),
        history=ints(torch.randint(3, (vocab,))).numpy(),
    )
    mask = rng.choice([None, np.full(-(-vocab // 32), 0x55555555, np.int32)])
    rows = [SampleRow(rule, position, pending=[vocab - 1], mask=mask, logprobs=5) for position in range(2)]
    for sampled in kernels.sample(torch.randn(2, vocab + rng.choice([0, 3])) * 3, rows):
        yield sampled.token, sampled.logprob, sampled.top
