"""`make check-installs`: installs the last commit in each way that users can, and serves from each install."""

import argparse
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.models import write_tiny_model

ROOT = Path(__file__).parents[2]
WAYS = ("wheel", "sdist", "git")
OLDER_PROCESSORS = {"Nehalem": "portable", "Haswell": "avx2"}  # numpy starts on none before the first
QEMU = "qemu-x86_64"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.installs", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--wrapper", type=shlex.split, default=[], help="A command to run the servers under.")
    parser.add_argument("--no-emulation", action="store_true", help="Skip the wheel's run on older processors.")
    arguments = parser.parse_args()
    emulate = "wheel" in arguments.only and not arguments.no_emulation
    if emulate and not shutil.which(QEMU):
        parser.error(f"{QEMU} is missing; install qemu-user or pass --no-emulation")

    with tempfile.TemporaryDirectory(prefix="forerun-installs-") as name:
        folder = Path(name)
        clone, model = folder / "clone", write_tiny_model(folder / "tiny")
        run("git", "clone", "--quiet", ROOT, clone)
        run("git", "-C", clone, "log", "-1", "--oneline")
        for way in arguments.only:
            began, environment = time.monotonic(), folder / way
            install(environment, package(way, clone, folder), clone / "constraints.txt")
            run(*arguments.wrapper, sys.executable, "-m", "tests.installs.serving", environment, model, cwd=ROOT)
            for processor, kernels in OLDER_PROCESSORS.items() if emulate and way == "wheel" else ():
                script = Path(__file__).with_name("older_processor.py")
                run(QEMU, "-cpu", f"{processor},-check", environment / "bin/python", "-I", script, kernels)
            print(f"{way}: passed in {time.monotonic() - began:.0f} s", flush=True)
            shutil.rmtree(environment)


def package(way, clone, folder):
    """What a user would give to pip. As for a release, the wheel is built from the sdist."""
    if way == "git":
        return f"git+{clone.as_uri()}"
    dist = folder / "dist"
    if not dist.exists():
        build = f"from setuptools.build_meta import build_sdist; build_sdist({str(dist)!r})"
        run(sys.executable, "-c", build, cwd=clone, stdout=subprocess.DEVNULL)
    (sdist,) = dist.glob("*.tar.gz")
    if way == "sdist":
        return sdist
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-cache-dir", "--wheel-dir", dist, sdist)
    return next(dist.glob("*.whl"))


def install(environment, package, constraints):
    """Only torch is pinned, so pip resolves the rest as it would for a user."""
    run(sys.executable, "-m", "venv", environment)
    pip = environment / "bin/python", "-m", "pip"
    run(*pip, "install", "--quiet", "--no-compile", "--constraint", constraints, "torch", cwd=environment)
    run(*pip, "install", "--quiet", "--no-compile", package, cwd=environment)
    run(*pip, "check", cwd=environment)


def run(*command, **options):
    if subprocess.run(command, check=False, **options).returncode:
        sys.exit(f"Failed: {shlex.join(map(str, command))}")


if __name__ == "__main__":
    main()
