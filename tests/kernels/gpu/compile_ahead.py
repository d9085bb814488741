"""Compiles every kernel for one architecture, with no GPU: `python -m tests.kernels.gpu.compile_ahead 90`.

The back end's own calls go through Triton's own launcher, stopped just short of the device, so these are the
binaries that a real launch would get. Prints them as JSON.
"""

import itertools
import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from forerun_kernels.gpu import activations, attention, cache, experts, matrix, products, recurrent, rowwise, sampler
from forerun_kernels.gpu.likeliest import likeliest
from forerun_kernels.gpu.resident import Resident
from forerun_kernels.gpu.tiles import ATTENTION, CONVOLUTIONS, DELTA_RULES, PRODUCTS
from forerun_kernels.protocol import SILU, DeltaInputs, Routing, Rows, Runs
from forerun_kernels.sampling import SampleRow, SampleRule
from test_support.kernels import blank, ints, ordered_weight
from tests.kernels.gpu.weights import any_weight

HOST = torch.device("cpu")
FORMATS = [*(form if isinstance(form, torch.dtype) else (form, 32) for form in PRODUCTS), ("e2m1", 16)]


class Driver:
    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def call_everything(rows, width, new):
    """Every entry of the table of tiles, on activations that `new(rows, width)` makes."""
    index = ints(range(rows + 1))[-rows:]
    for form, inputs in itertools.product(FORMATS, (width, 1024)):
        packed = matrix.pack(any_weight(width, inputs, form), None, HOST)
        if packed.row_scales is None:
            products.embed(packed, index, new(rows, inputs))
        products.linear(new(rows, inputs), packed, new(rows, width), add=rows == 1)
        gate_up, count = matrix.pack(any_weight(2 * inputs, width, form), None, HOST), min(rows, 16)
        group = experts.group_experts([gate_up] * count, [packed] * count)
        routing = Routing(count, renormalize=rows == 1, scales=torch.ones(count) if inputs == width else None)
        experts.mix_experts(new(rows, width), new(rows, count), routing, group, SILU, new(rows, width))
    products.linear(
        new(rows, width), matrix.pack(ordered_weight(width, width, (4, 32))[0], None, HOST), new(rows, width)
    )
    places = Rows(index, index, ints([[0] * width]))
    for dtype, widest in ATTENTION:
        heads, head_dim = (1, widest - 8) if rows == 1 else (16, widest)
        paged = cache.new_cache((1, rows, heads, head_dim), dtype, HOST)
        x = new(rows, heads * head_dim)
        cache.store(x, x, paged, places)
        cache.move(paged, index, index)
        attention.attend(x, paged, places, x, window=rows % 64, sinks=torch.ones(heads) if widest == 64 else None)
    runs = Runs(ints([[0, 1, -1]] * (rows + 1))[1:], ints([[-1, -1]] * (rows + 1))[1:])
    for tile in DELTA_RULES:
        x, gates = new(rows, tile.depth), new(rows, 1)
        inputs = DeltaInputs(x, x, x, gates, gates, torch.ones(1), torch.ones(1))
        recurrent.delta_rule(inputs, torch.ones(1, 1, tile.depth, tile.depth), runs, None if rows == 1 else x)
    x = new(rows, width)
    for tile in CONVOLUTIONS:
        recurrent.convolve(x, torch.ones(tile.depth, width), torch.ones(1, tile.depth - 1, width), runs, x)
    rowwise.rms_norm(x, torch.ones(width), 1e-5, x)
    rowwise.norm_heads(x, torch.ones(width), 1e-5)
    rowwise.rotate(x, index, torch.ones(1, 2))
    activations.glu(x, x, x)
    activations.soft_cap(x, 30)
    rowwise.scale(x, rows, x, add=rows == 1)
    rowwise.put_rows(x, index, x)
    rowwise.take_rows(x, index, x)
    sampler._sample_slab(x, [SampleRow(SampleRule(width, temperature=1.0, top_p=0.5), 0)] * rows, Resident(HOST), 0)
    likeliest(x, 1)


def main(architecture):
    triton.runtime.driver.set_active(Driver(architecture))
    binaries, run = {}, JITFunction.run

    def compile_only(function, *arguments, warmup, **options):
        binary = run(function, *arguments, warmup=True, **options)
        binaries[binary.hash] = binary

    JITFunction.run = compile_only
    call_everything(64, 128, torch.zeros)
    aligned = set(binaries)
    call_everything(1, 1, blank)
    call_everything(7, 37, blank)
    report = [
        {
            "name": binary.name,
            "shared": binary.metadata.shared,
            "bytes": len(binary.asm["cubin"]),
            "tf32": ".tf32" in binary.asm["ptx"],
            "atomic": bool(re.search(r"\s(atom|red)\.", binary.asm["ptx"])),
            "variant": key not in aligned,
        }
        for key, binary in binaries.items()
    ]
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
