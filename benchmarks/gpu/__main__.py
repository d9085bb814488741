"""Check the Triton kernels and the engine on this machine's GPU, then time a step. Needs no network."""

import argparse
import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHECKS = ROOT / "tests" / "kernels" / "gpu" / "checks"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", choices=["checks", "timings"], help="Run one half.")
    parser.add_argument("--interpret", action="store_true", help="Rehearse on the CPU, with tiny shapes.")
    arguments = parser.parse_args()
    # Triton and the hub's client read these when they are imported.
    os.environ |= {"TRITON_INTERPRET": str(int(arguments.interpret)), "HF_HUB_OFFLINE": "1"}
    sys.path.insert(0, str(ROOT / "kernels"))  # it runs from a checkout, with nothing installed

    import pytest

    from forerun_kernels.protocol import KernelsUnavailable
    from forerun_kernels.select import load_kernels

    try:
        kernels = load_kernels("triton")
    except KernelsUnavailable as error:
        parser.exit(1, f"{error}\nThis command can rehearse without a GPU, given --interpret.\n")
    print(f"Kernels: {kernels.description}.", flush=True)
    status = 0
    if arguments.only != "timings":
        options = "-q", "--tb=short", "-p", "no:cacheprovider", "-o", "python_files=check_*.py"
        status = pytest.main([*options, f"--confcutdir={CHECKS}", str(CHECKS)])
    if arguments.only != "checks":
        from benchmarks.gpu.table import print_timings

        if not print_timings(kernels):
            status = 1
    if status:
        print("\nSome checks failed; see above.")
    return status


if __name__ == "__main__":
    sys.exit(main())
