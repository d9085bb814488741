"""Run by an install's Python under an emulator. The argument is the instruction set that the processor should get."""

import sys
from pathlib import Path

import forerun_kernels.cpu


def main(expected):
    assert Path(forerun_kernels.__file__).is_relative_to(sys.prefix), forerun_kernels.__file__
    sys.path.append(str(Path(__file__).parents[2]))
    from test_support.odd_shapes import check_odd_shapes

    back_end = forerun_kernels.cpu.CpuKernels(threads=2)
    assert back_end.isa == expected, back_end.isa
    for seed in range(20):
        check_odd_shapes(back_end, seed)
    print(f"The emulated processor got the {expected} kernels, and they agree with the reference.")


if __name__ == "__main__":
    main(sys.argv[1])
