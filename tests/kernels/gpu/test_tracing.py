"""The counts are only as good as what the trace notices."""

import pytest
import torch

from benchmarks.gpu.tracing import Counts, Trace


@pytest.mark.parametrize(
    ("act", "waits"),
    [
        (lambda x: torch.tensor([1, 2], device=x.device), 1),
        (lambda x: x.new_tensor([1, 2, 3, 4]), 1),
        (lambda x: x[[0, 1]], 1),
        (lambda x: x[:, range(2)], 1),
        (lambda x: torch.zeros(4).to(x.device), 1),
        (lambda x: torch.zeros(4).to(x.device, non_blocking=True), 0),
    ],
)
def test_every_way_to_upload_is_counted(act, waits):
    trace, x = Trace(None), torch.empty(3, 3, device="meta")
    with trace.active():
        trace.counts = Counts()
        act(x)
    assert (trace.counts.uploaded_bytes, trace.counts.waits) == (16, waits)
