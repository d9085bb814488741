"""`python -m benchmarks.gpu`, under the interpreter and with only what a bare GPU machine has."""

import os
import subprocess
import sys

import pytest
import torch

ABSENT = ["ray", "xgrammar", "llguidance", "pydantic", "fastapi", "psutil", "forerun_kernels.cpu", "deployments"]
COMMAND = "import runpy; runpy.run_module('benchmarks.gpu', run_name='__main__')"


@pytest.fixture
def run_bare(pytestconfig):
    def run(program, *arguments):
        command = [sys.executable, "-c", f"import sys; sys.modules |= dict.fromkeys({ABSENT})\n{program}", *arguments]
        environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)

    return run


def test_every_check_passes_under_the_interpreter_and_every_column_is_timed(run_bare):
    done = run_bare(COMMAND, "--interpret")
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout
    assert "| a prompt of 3 |" in done.stdout
    assert "| 3 rows, context 2 |" in done.stdout
    assert "failed" not in done.stdout, done.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so_in_a_sentence(run_bare):
    done = run_bare(COMMAND)
    assert done.returncode == 1
    assert done.stderr.startswith("The Triton kernels need an NVIDIA GPU")
