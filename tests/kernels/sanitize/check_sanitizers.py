"""What only `make sanitize` runs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from forerun_kernels.cpu.extension import load_extension
from test_support.odd_shapes import check_odd_shapes

OVERRUN = """
import torch
from forerun_kernels.cpu import CpuKernels

x = torch.ones(1, 64)
x.untyped_storage().resize_(56 * 4)
CpuKernels().rms_norm(x, torch.ones(64), 1e-5, torch.empty(1, 64))
"""


def test_the_extension_under_test_reports_a_read_past_a_buffer(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(Path(load_extension().__file__).parent)}
    run = subprocess.run([sys.executable, "-c", OVERRUN], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode != 0
    assert "AddressSanitizer" in run.stderr
    assert re.search(r"#0 .* kernels/forerun_kernels/cpu/csrc/", run.stderr)


@pytest.mark.parametrize("first_seed", range(1000, 1500, 100))
def test_many_more_odd_shapes(cpu, first_seed):
    for seed in range(first_seed, first_seed + 100):
        check_odd_shapes(cpu, seed)
