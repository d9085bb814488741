import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # the most that one program may have


@pytest.fixture(scope="module")
def compiled(pytestconfig):
    def compile_for(architecture):
        command = [sys.executable, "-m", "tests.kernels.gpu.compile_ahead", str(architecture)]
        environment = os.environ | {"TRITON_INTERPRET": "0"}
        done = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    with ThreadPoolExecutor() as pool:
        return dict(zip(SHARED_MEMORY, pool.map(compile_for, SHARED_MEMORY), strict=True))


@pytest.fixture(params=SHARED_MEMORY)
def architecture(request):
    return request.param


def test_every_kernel_compiles_within_the_shared_memory(compiled, architecture, pytestconfig):
    sources = "".join(path.read_text() for path in pytestconfig.rootpath.glob("kernels/forerun_kernels/gpu/*.py"))
    assert {binary["name"] for binary in compiled[architecture]} == set(re.findall(r"@kernel.*\ndef (\w+)", sources))
    for binary in compiled[architecture]:
        assert binary["bytes"] > 0
        assert binary["shared"] <= SHARED_MEMORY[architecture], binary


def test_no_size_or_alignment_of_a_batch_gets_a_binary_of_its_own(compiled, architecture):
    assert [binary for binary in compiled[architecture] if binary["variant"]] == []


def test_float32_is_never_cut_to_tf32(compiled, architecture):
    assert [binary for binary in compiled[architecture] if binary["tf32"]] == []


def test_no_kernel_uses_an_atomic_operation(compiled, architecture):
    assert [binary for binary in compiled[architecture] if binary["atomic"]] == []
