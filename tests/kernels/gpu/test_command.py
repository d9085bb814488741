"""`python -m benchmarks.gpu`, under the interpreter and with only what a bare GPU machine has."""

import os
import subprocess
import sys
import time

import pytest
import torch

from benchmarks.gpu.__main__ import _run

ABSENT = ["ray", "xgrammar", "llguidance", "pydantic", "fastapi", "psutil", "forerun_kernels.cpu", "deployments"]


@pytest.fixture
def run_bare(pytestconfig, tmp_path):
    def run(*arguments):
        (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))")
        command = [sys.executable, "-m", "benchmarks.gpu", "--output", tmp_path / "report", *arguments]
        environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(tmp_path)}
        done = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
        assert (tmp_path / "report").read_text() == done.stdout
        return done

    return run


def test_every_check_passes_under_the_interpreter_and_every_row_is_timed(run_bare):
    done = run_bare("--interpret")
    assert done.returncode == 0, done.stdout + done.stderr
    for expected in " passed", "| a prompt of 3 |", "| 3 rows, context 2 |", "GPTQ", "from its MTP head |":
        assert expected in done.stdout
    assert "failed" not in done.stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so_in_a_sentence(run_bare):
    done = run_bare()
    assert done.returncode == 1
    assert done.stdout.startswith("The Triton kernels need an NVIDIA GPU")


def test_a_part_that_runs_out_of_time_is_stopped_with_its_ranks(tmp_path, monkeypatch):
    (tmp_path / "hanging.py").write_text("import os, signal; os.fork(); signal.pause()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert not _run(["hanging"], time.monotonic() + 1)
