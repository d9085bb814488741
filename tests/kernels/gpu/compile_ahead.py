"""Compiles the kernels for one architecture, and prints them as JSON: `python -m tests.kernels.gpu.compile_ahead 90`.

With `--few`, it takes two kinds of attention and three formats of weights.
"""

import json
import sys

import torch

from benchmarks.gpu import every_kernel
from benchmarks.gpu.binaries import Compiler, read
from test_support.kernels import blank


def call_few(rows, width, new):
    every_kernel.call_products([torch.bfloat16, (4, 128), ("e4m3", 128)], rows, width, new)
    every_kernel.call_attention([(torch.bfloat16, 128), (torch.uint8, 64)], rows, new)
    every_kernel.call_the_rest(rows, width, new)


if __name__ == "__main__":
    compiler, call = Compiler([int(sys.argv[1])]), call_few if "--few" in sys.argv else every_kernel.call_everything
    with compiler.instead_of_launching():
        call(16, 128, torch.zeros)
        aligned = set(compiler.compiled)
        call(1, 1, blank)
        call(7, 37, blank)
    binaries = compiler.compiled.items()
    print(json.dumps([read(kernel)._asdict() | {"variant": key not in aligned} for key, kernel in binaries]))
