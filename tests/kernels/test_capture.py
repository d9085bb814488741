import gc

import pytest
import torch

from forerun_kernels.protocol import Rows
from test_support.kernels import blank, ints, linear, ordered_weight, random_weight, same_bits


class Layer:
    """Every kernel that can be captured, each reading what the one before wrote."""

    def __init__(self, kernels):
        torch.manual_seed(1)
        self.kernels = kernels
        self.table = kernels.pack(random_weight(50, 40, torch.bfloat16)[0])
        self.qkv = kernels.pack(ordered_weight(96, 40, (8, 32))[0], torch.randn(96))
        self.norm, self.cos_sin = torch.randn(40), torch.randn(12, 16)
        self.cache = kernels.new_cache(3, 4, 1, 16, torch.float16)
        self.tokens, self.index = ints([0, 0, 0]), ints([0, 0])
        self.targets = ints([-1, -1])
        self.rows = Rows(ints([0, 1, 2]), ints([0, 0, 0]), ints([[2, 0, 1]]))
        self.buffers = [blank(3, width) for width in (40, 40, 96, 64, 32)]
        self.out = blank(2, 32)

    def stage(self, step):
        self.tokens[:] = ints([step, 49 - step, 7])
        self.index[:] = ints([2, step % 2])
        self.targets[:] = ints([-1, step - 1])
        self.rows.positions[:] = torch.arange(3) + 3 * step

    def launch(self):
        kernels, (x, normed, qkv, attended, gated) = self.kernels, self.buffers
        kernels.embed(self.table, self.tokens, x)
        kernels.rms_norm(x, self.norm, 1e-5, normed)
        kernels.linear(normed, self.qkv, qkv)
        kernels.linear(x, self.qkv, qkv, add=True)
        kernels.norm_heads(qkv[:, :80], self.norm[:16], 1e-5)
        kernels.rotate(qkv[:, :80], self.rows.positions, self.cos_sin)
        kernels.store(qkv[:, 64:80], qkv[:, 80:], self.cache, self.rows)
        kernels.attend(qkv[:, :64], self.cache, self.rows, attended, window=5)
        kernels.glu(*attended.chunk(2, dim=1), gated)
        kernels.scale(x[:, :32], 0.5, gated, add=True)
        kernels.soft_cap(gated, 2)
        kernels.put_rows(x[:2, 8:], self.targets, gated)
        kernels.take_rows(gated, self.index, self.out)


def test_a_replay_equals_the_calls_on_what_the_buffers_hold_by_then(kernels):
    eager, captured = Layer(kernels), Layer(kernels)
    replay = kernels.capture(captured.launch)
    for step in range(4):
        eager.stage(step)
        eager.launch()
        captured.stage(step)
        replay()
        assert captured.out.isfinite().all()
        assert same_bits(captured.out, eager.out)


def test_a_capture_keeps_its_operands_alive(cpu):
    weight, x, out = torch.randn(300, 300), torch.randn(200, 300), blank(200, 300)
    replay = cpu.capture(lambda: cpu.linear(x.clone(), cpu.pack(weight), out))
    gc.collect()
    replay()
    assert same_bits(out, linear(cpu, x, cpu.pack(weight)))


def test_calls_run_at_once_again_after_a_capture_that_failed(cpu):
    with pytest.raises(ZeroDivisionError):
        cpu.capture(lambda: 1 / 0)
    assert linear(cpu, torch.ones(1, 2), cpu.pack(torch.ones(1, 2))).item() == 2


def test_a_replay_checks_what_the_index_buffers_hold_by_then(cpu):
    layer = Layer(cpu)
    replay = cpu.capture(layer.launch)
    replay()
    layer.tokens[1] = 50
    with pytest.raises(IndexError, match="token 50"):
        replay()
