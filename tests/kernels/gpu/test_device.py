"""What the GPU's back end asks of torch, with stand-ins for CUDA."""

import contextlib
import gc

import numpy as np
import pytest
import torch

from forerun_kernels.cuda import current_gpu
from forerun_kernels.gpu import resident, rules
from forerun_kernels.gpu.graphs import Graphs
from forerun_kernels.protocol import KernelsUnavailable
from forerun_kernels.sampling import SampleRow, SampleRule
from forerun_kernels.transfer import upload


@pytest.mark.parametrize(("cuda", "needed"), [("13.0", "driver 580 or later"), ("12.8", "driver 525 or later")])
def test_an_old_driver_is_named_with_the_one_that_torch_needs(monkeypatch, cuda, needed):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Please update it.")

    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "get_device_capability", refuse)
    with pytest.raises(KernelsUnavailable, match=rf"too old \(found version 11040\)\. .*CUDA {cuda}, .*{needed}"):
        current_gpu()


def test_graphs_share_a_pool_and_never_name_one_whose_graphs_are_all_gone(monkeypatch):
    pools = []

    class Graph:
        def replay(self):
            pass

        def pool(self):
            return self.handle

    def capturing(graph, pool, capture_error_mode):
        graph.handle = pool or object()
        pools.append(graph.handle)
        return contextlib.nullcontext()

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capturing)
    graphs = Graphs()
    replays = [graphs.record(list) for _ in range(3)]
    del replays[0]
    replays.append(graphs.record(list))
    assert len(set(pools)) == 1
    replays.clear()
    gc.collect()
    graphs.record(list)
    assert len(set(pools)) == 2


def penalized(vocab):
    history = (np.arange(vocab) % 100 == 0).astype(np.int32)
    return SampleRule(vocab, temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=1.05, history=history)


def test_a_step_of_64_requests_with_penalties_uploads_a_few_kilobytes(monkeypatch):
    sizes, table = [], resident.Resident(torch.device("cpu"))
    rows = [SampleRow(penalized(152_064), 0) for _ in range(64)]
    rules.upload_rules(rows, table)
    for module in rules, resident:
        monkeypatch.setattr(module, "upload", lambda array, device: sizes.append(array.nbytes) or upload(array, device))
    for token, row in enumerate(rows):
        row.rule.count(token)
    rules.upload_rules(rows, table)
    assert sum(sizes) < 10 * 1024
    assert all(np.array_equal(own, row.rule.history) for own, row in zip(table.table, rows, strict=True))


def test_the_table_does_not_grow_with_the_requests_that_have_left():
    table = resident.Resident(torch.device("cpu"))
    for _ in range(10):
        table.update([penalized(200), penalized(200)])
    assert table.table.shape == (2, 200)
