import shutil

import pytest

from engine.config import Config
from engine.ranks.fingerprint import replica_fingerprint
from engine.ranks.rank import Rank
from engine.resolve import resolve
from engine.worker.startup import start_worker
from forerun_kernels.cpu import CpuKernels, instruction_sets
from test_support.models import write_tiny_model


@pytest.fixture
def plan(tmp_path):
    return resolve(Config(str(write_tiny_model(tmp_path / "served")), num_gpu_blocks_override=256))


def test_a_worker_tells_weights_that_were_overwritten_in_place(plan, tmp_path):
    before = start_worker(plan, grammars=False).capacity.fingerprint
    assert start_worker(plan, threads=1, grammars=False).capacity.fingerprint == before
    shutil.copy(write_tiny_model(tmp_path / "newer", seed=1) / "model.safetensors", plan.target.source)
    after = start_worker(plan, grammars=False).capacity.fingerprint
    assert after.weights != before.weights
    assert after.arithmetic == before.arithmetic


def test_each_instruction_set_has_its_own_arithmetic(plan):
    prints = [replica_fingerprint(plan, Rank(CpuKernels(1, isa))) for isa in instruction_sets()]
    assert len({each.arithmetic for each in prints}) == len(prints)
    assert len({each.weights for each in prints}) == 1
