"""Compiles the kernels with no GPU, and reads their machine code.

The back end's own calls go through Triton's own launcher, stopped just short of the device, so these are the
binaries that a real launch would get.
"""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?);")


class Binary(NamedTuple):
    name: str
    architecture: int
    constants: dict[str, Any]
    shared_bytes: int
    tensor_memory: int  # columns
    spilled_bytes: int  # of each thread's stack
    products: list[str]  # the kinds of tensor-core instruction in it
    loop_cost: float | None  # instructions for each tensor-core operation, in the shortest loop that has any
    tf32: bool
    float_atomics: bool


class Compiler:
    def __init__(self, architectures: Sequence[int]) -> None:
        self._drivers = [_driver(architecture) for architecture in architectures]
        triton.runtime.driver.set_active(self._drivers[0])
        self._run = JITFunction.run
        self.compiled: dict[str, Any] = {}

    def launch(self, function: Any, *arguments: object, warmup: bool, **options: object) -> None:
        for driver in self._drivers:
            triton.runtime.driver.set_active(driver)
            kernel = self._run(function, *arguments, warmup=True, **options)
            self.compiled[kernel.hash] = kernel

    @contextlib.contextmanager
    def instead_of_launching(self) -> Iterator[None]:
        with patch.object(JITFunction, "run", lambda *arguments, **options: self.launch(*arguments, **options)):
            yield


def read(kernel: Any) -> Binary:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        has_products = "mma" in kernel.asm["ptx"]
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", *["-sass"] * has_products, file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    names, (stack,) = kernel.src.fn.arg_names, re.findall(r"STACK:(\d+)", listing)
    return Binary(
        name=kernel.name,
        architecture=kernel.metadata.target.arch,
        constants={names[place]: value for (place,), value in kernel.src.constants.items() if names[place].isupper()},
        shared_bytes=kernel.metadata.shared,
        tensor_memory=getattr(kernel.metadata, "tmem_size", None) or 0,
        spilled_bytes=int(stack),
        products=sorted(set(re.findall(r"\b(\w+MMA)\b", listing))),
        loop_cost=_loop_cost([(int(address, 16), text) for address, text in _INSTRUCTION.findall(listing)]),
        tf32=".tf32" in kernel.asm["ptx"],
        float_atomics=bool(re.search(r"\s(atom|red)\.\S*f(16|32|64)", kernel.asm["ptx"])),
    )


def _loop_cost(code: Sequence[tuple[int, str]]) -> float | None:
    """Every instruction of the loop counts, even those that most turns skip."""
    jumps = [(int(to[1], 16), at) for at, text in code if (to := re.search(r"BRA.*0x([0-9a-f]+)", text))]
    loops = ([text for at, text in code if start <= at <= end] for start, end in jumps if start < end)
    sizes = [(len(loop), operations) for loop in loops if (operations := sum(map(_operations, loop)))]
    return min(sizes)[0] / min(sizes)[1] if sizes else None


def _operations(instruction: str) -> int:
    """One is a warp's product of 16 by 8 by 16. On sm_90 an instruction holds one for every 8 of its columns."""
    wide = re.search(r"HGMMA\.64x(\d+)x16", instruction)
    return int(wide[1]) // 8 if wide else int("HMMA.16816" in instruction)


def _driver(architecture: int) -> SimpleNamespace:
    """Triton keeps binaries by device, so each architecture poses as one."""
    return SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
    )
