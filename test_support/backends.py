"""The back ends that this machine can run. A new one joins every kernel test by joining `NAMES`."""

from functools import cache

from forerun_kernels.cpu import CpuKernels, instruction_sets
from forerun_kernels.reference import ReferenceKernels


def _is_permitted(isa):
    """A sandbox may show AMX and refuse its use."""
    try:
        CpuKernels(1, isa)
    except RuntimeError:
        return False
    return True


CPU_NAMES = tuple(filter(_is_permitted, instruction_sets()))
NAMES = ("reference", *CPU_NAMES)


@cache
def back_end(name, threads=2):
    return ReferenceKernels() if name == "reference" else CpuKernels(threads, isa=name)
