"""`make check-installs`: installs the last commit in each way that users can, and serves from each install."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from test_support.models import write_tiny_model

ROOT = Path(__file__).parents[2]
WAYS = ("wheel", "sdist", "git")
OLDER_PROCESSORS = {"Nehalem": "portable", "Haswell": "avx2"}  # numpy starts on none before the first
QEMU = "qemu-x86_64"
OURS = ("deployments", "engine", "_forerun_cpu", "forerun")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.installs", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--wrapper", type=shlex.split, default=[], help="A command to run the servers under.")
    parser.add_argument("--no-emulation", action="store_true", help="Skip the wheel's run on older processors.")
    arguments = parser.parse_args()
    emulate = "wheel" in arguments.only and not arguments.no_emulation
    if emulate and not shutil.which(QEMU):
        parser.error(f"{QEMU} is missing; install qemu-user or pass --no-emulation")

    folder = Path(tempfile.mkdtemp(prefix="forerun-installs-"))
    print(f"Working in {folder}, which stays if a check fails.", flush=True)
    clone, model = folder / "clone", write_tiny_model(folder / "tiny")
    run("git", "clone", "--quiet", ROOT, clone)
    run("git", "-C", clone, "--no-pager", "log", "-1", "--oneline")
    for way in arguments.only:
        began, environment, first = time.monotonic(), folder / way, folder / arguments.only[0]
        if environment == first:
            start_with_torch(environment, clone / "constraints.txt")
        else:
            start_with_dependencies(environment, first)
        install(environment, package(way, clone, folder))
        run(*arguments.wrapper, sys.executable, "-m", "tests.installs.serving", environment, model, cwd=ROOT)
        for processor, kernels in OLDER_PROCESSORS.items() if emulate and way == "wheel" else ():
            script = Path(__file__).with_name("older_processor.py")
            run(QEMU, "-cpu", f"{processor},-check", environment / "bin/python", "-I", script, kernels)
        print(f"{way}: passed in {time.monotonic() - began:.0f} s", flush=True)
    shutil.rmtree(folder)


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


def start_with_torch(environment, constraints):
    """Only torch is pinned, so pip resolves the rest as it would for a user."""
    run(sys.executable, "-m", "venv", environment)
    python(environment, "-m", "pip", "install", "--quiet", "--constraint", constraints, "torch")


def start_with_dependencies(environment, source):
    """Hard links to what pip installed into `source`, but for forerun, since unpacking it again shows nothing."""
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    (packages,) = source.glob("lib/python*/site-packages")

    def ours(parent, names):
        return [name for name in names if Path(parent) == packages and name.startswith(OURS)]

    target = environment / packages.relative_to(source)
    shutil.copytree(packages, target, ignore=ours, copy_function=os.link, dirs_exist_ok=True)
    script = Path(shutil.copy(source / "bin/serve", environment / "bin"))
    script.write_text(script.read_text().replace(str(source), str(environment)))


def install(environment, package):
    python(environment, "-m", "pip", "install", "--quiet", package)
    python(environment, "-m", "pip", "check")


def python(environment, *words):
    run(environment / "bin/python", *words, cwd=environment)


def run(*command, **options):
    if subprocess.run(command, check=False, **options).returncode:
        sys.exit(f"Failed: {shlex.join(map(str, command))}")


if __name__ == "__main__":
    main()
