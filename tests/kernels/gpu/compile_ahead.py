"""Compiles every kernel for one architecture, with no GPU: `python -m tests.kernels.gpu.compile_ahead 90`.

The back end's own calls go through Triton's own launcher, stopped just short of the device, so these are the
binaries that a real launch would get. Prints them as JSON.
"""

import itertools
import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from forerun_kernels.gpu import activations, attention, cache, matrix, products, rowwise, sampler
from forerun_kernels.gpu.tiles import ATTENTION, PRODUCTS
from forerun_kernels.protocol import Rows
from forerun_kernels.sampling import SampleRow, SampleRule
from test_support.kernels import blank, ints, ordered_weight, random_weight

HOST = torch.device("cpu")


class Driver:
    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def call_everything(rows, width, new):
    """Every entry of the table of tiles, on activations that `new(rows, width)` makes."""
    index = ints(range(rows + 1))[-rows:]
    for form, inputs in itertools.product(PRODUCTS, (width, 1024)):
        weight, _ = random_weight(width, inputs, (form, 32) if isinstance(form, int) else form)
        packed = matrix.pack(weight, None, HOST)
        products.embed(packed, index, new(rows, inputs))
        products.linear(new(rows, inputs), packed, new(rows, width), add=rows == 1)
    products.linear(
        new(rows, width), matrix.pack(ordered_weight(width, width, (4, 32))[0], None, HOST), new(rows, width)
    )
    places = Rows(index, index, ints([[0] * width]))
    for dtype, widest in ATTENTION:
        heads, head_dim = (1, widest - 8) if rows == 1 else (16, widest)
        paged = cache.new_cache((1, rows, heads, head_dim), dtype, HOST)
        x = new(rows, heads * head_dim)
        cache.store(x, x, paged, places)
        attention.attend(x, paged, places, x, window=rows % 64, sinks=torch.ones(heads) if widest == 64 else None)
    x = new(rows, width)
    rowwise.rms_norm(x, torch.ones(width), 1e-5, x)
    rowwise.norm_heads(x, torch.ones(width), 1e-5)
    rowwise.rotate(x, index, torch.ones(1, 2))
    activations.glu(x, x, x)
    activations.soft_cap(x, 30)
    rowwise.scale(x, rows, x, add=rows == 1)
    rowwise.put_rows(x, index, x)
    rowwise.take_rows(x, index, x)
    sampler._sample_slab(x, [SampleRow(SampleRule(width, temperature=1.0, top_p=0.5), 0)] * rows, 1)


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
            "variant": key not in aligned,
        }
        for key, binary in binaries.items()
    ]
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
