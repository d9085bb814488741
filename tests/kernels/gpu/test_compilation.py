import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

# The most that one program may have. sm_89 lays it out as sm_80 does, and has less of it.
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
IN_FULL = 80, 90


@pytest.fixture(scope="module")
def run(pytestconfig):
    def run_module(*arguments):
        command, environment = [sys.executable, "-m", *map(str, arguments)], os.environ | {"TRITON_INTERPRET": "0"}
        done = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run_module


@pytest.fixture(scope="module")
def compiled(run):
    def compile_for(architecture):
        few = [] if architecture in IN_FULL else ["--few"]
        return json.loads(run("tests.kernels.gpu.compile_ahead", architecture, *few))

    with ThreadPoolExecutor(2) as pool:
        return dict(zip(SHARED_MEMORY, pool.map(compile_for, SHARED_MEMORY), strict=True))


@pytest.fixture(params=SHARED_MEMORY)
def architecture(request):
    return request.param


def test_every_kernel_compiles_within_the_memory_of_a_program(compiled, architecture, pytestconfig):
    sources = "".join(path.read_text() for path in pytestconfig.rootpath.glob("kernels/forerun_kernels/gpu/*.py"))
    assert {binary["name"] for binary in compiled[architecture]} == set(re.findall(r"@kernel.*\ndef (\w+)", sources))
    assert [binary for binary in compiled[architecture] if binary["shared_bytes"] > SHARED_MEMORY[architecture]] == []
    assert [binary for binary in compiled[architecture] if binary["tensor_memory"] > 512] == []


@pytest.mark.parametrize("fault", ["variant", "tf32", "float_atomics"])
def test_nothing_is_compiled_that_would_let_the_batch_change_a_row(compiled, architecture, fault):
    """A variant is a binary for one size or alignment of a batch."""
    assert [binary for binary in compiled[architecture] if binary[fault]] == []


def test_a_formats_tiles_multiply_with_one_kind_of_instruction(compiled, architecture):
    kinds = defaultdict(set)
    for binary in compiled[architecture]:
        if (constants := binary["constants"]).get("BITS") and binary["products"]:
            kinds[binary["name"], constants["BITS"], constants["FLOATS"]].add(tuple(binary["products"]))
    assert len(kinds) >= 2
    assert {form: found for form, found in kinds.items() if len(found) > 1} == {}


def test_published_models_stay_within_the_counts(compiled, run, tmp_path):
    printed = run("benchmarks.gpu", "--only", "counts", "--output", tmp_path / "report")
    rows = re.findall(r"^\| (.+) \| ([\d.,]+) \| ([\d,]+) \|$", printed, re.MULTILINE)
    limits = {
        "MiB of all": (3, 1023),
        "graph replays": (3, 1),
        "waits": (3, 2),
        "KiB uploaded": (3, 255),
        "kernels for a dense layer": (2, 10),
        "registers spilled": (2, 0),
        "instructions for a tensor-core operation": (2, 10),
    }
    for name, (times, most) in limits.items():
        counted = [float(value.replace(",", "")) for title, value, _ in rows if name in title]
        assert len(counted) == times, name
        assert all(0 < value <= most or value == most for value in counted), (name, counted)
