from types import SimpleNamespace

import pytest

from deployments.worker.visibility import reveal_neighbours


@pytest.mark.parametrize(
    ("given", "seen"),
    [
        ([("a", "4"), ("a", "2"), ("b", "0"), ("a", "7")], ["4,2,7", "2,4,7", "0", "7,4,2"]),
        ([("a", "GPU-f1"), ("a", "GPU-0c")], ["GPU-f1,GPU-0c", "GPU-0c,GPU-f1"]),
        ([("a", ""), ("a", "")], ["", ""]),
    ],
)
def test_a_rank_sees_its_own_gpu_first_and_then_its_neighbours(given, seen):
    for (host, own), expected in zip(given, seen, strict=True):
        environment = {"CUDA_VISIBLE_DEVICES": own}
        reveal_neighbours(SimpleNamespace(host=host, exchange=lambda _: given), environment)
        assert environment == {"CUDA_VISIBLE_DEVICES": expected}
