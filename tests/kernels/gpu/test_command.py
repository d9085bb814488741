"""`python -m benchmarks.gpu`, under the interpreter and with only what a bare GPU machine has."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support.models import write_tiny_model

ABSENT = ["ray", "xgrammar", "pydantic", "fastapi", "psutil", "kernels.cpu", "deployments"]
COMMAND = "import runpy; runpy.run_module('benchmarks.gpu', run_name='__main__')"
GRAMMAR_BESIDE_PLAIN = """
from engine.config import Config
from engine.local import LocalEngine
from engine.model.resolve import resolve
from engine.protocol import Grammar, Request, Sampling, Stopping
from engine.worker.startup import start_worker

engine = LocalEngine(start_worker(resolve(Config(sys.argv[1], kernels="reference"))))
stopping = Stopping(max_tokens=2, ignore_eos=True)
grammars = {"a": Grammar("key", "{}"), "b": None}
requests = [Request(id, (5, 6), Sampling(), stopping, grammar=grammar) for id, grammar in grammars.items()]
for id, outputs in sorted(engine.run(requests).items()):
    print(outputs[-1].finish.reason, outputs[-1].finish.error)
"""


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
    assert "failed" not in done.stdout, done.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so_in_a_sentence(run_bare):
    done = run_bare(COMMAND)
    assert done.returncode == 1
    assert done.stderr.startswith("The Triton kernels need an NVIDIA GPU")


def test_without_xgrammar_a_grammar_fails_its_own_request(run_bare, tmp_path):
    done = run_bare(GRAMMAR_BESIDE_PLAIN, str(write_tiny_model(tmp_path)))
    assert done.returncode == 0, done.stderr
    refused, served = done.stdout.splitlines()
    assert refused.startswith("error")
    assert "structured output needs xgrammar" in refused
    assert served.startswith("length")
