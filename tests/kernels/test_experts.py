import gc
from itertools import pairwise

import pytest
import torch

from forerun_kernels.protocol import SILU, Routing
from test_support.backends import CPU_NAMES, NAMES, back_end
from test_support.kernels import (
    ACTIVATIONS,
    FORMATS,
    MINIFLOATS,
    blank,
    gated,
    linear,
    random_weight,
    same_bits,
    stayed_inside,
    strided,
)


class Mixture:
    def __init__(self, kernels, count, hidden, width, form=torch.float32, down_form=None):
        torch.manual_seed(1)
        self.kernels = kernels
        shapes = (2 * width, hidden, form), (hidden, width, down_form or form)
        drawn = [[(*random_weight(*shape), torch.randn(shape[0])) for _ in range(count)] for shape in shapes]
        self.exact = [[(values, bias) for _, values, bias in side] for side in drawn]
        self.packed = [[kernels.pack(weight, bias) for weight, _, bias in side] for side in drawn]
        self.experts = kernels.group_experts(*self.packed)

    def mix(self, x, logits, routing, activation=SILU, kernels=None):
        out = blank(*x.shape)
        (kernels or self.kernels).mix_experts(strided(x), strided(logits), routing, self.experts, activation, out)
        assert stayed_inside(out)
        return out

    def in_float64(self, x, activation=SILU):
        """Every expert's result for every row: [rows, experts, hidden]."""
        results = []
        for (gate_up, gate_up_bias), (down, down_bias) in zip(*self.exact, strict=True):
            inner = x.double() @ gate_up.T + gate_up_bias
            results.append(gated(*inner.chunk(2, dim=1), activation) @ down.T + down_bias)
        return torch.stack(results, dim=1)

    def by_other_kernels(self, x, expert):
        inner = linear(self.kernels, x, self.packed[0][expert])
        gate, up = inner.chunk(2, dim=1)
        self.kernels.glu(gate, up, up)
        return linear(self.kernels, up, self.packed[1][expert])


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.kind)
@pytest.mark.parametrize(("top_k", "renormalize", "scaled"), [(1, False, False), (3, True, True), (19, False, True)])
def test_a_row_is_the_weighted_sum_of_its_best_experts(kernels, activation, top_k, renormalize, scaled):
    mixture, x, logits = Mixture(kernels, 19, 37, 21), torch.randn(5, 37), torch.randn(5, 19) * 2
    scales = torch.rand(19) + 0.5 if scaled else None
    best = logits.double().softmax(1).topk(top_k)
    weights = best.values / best.values.sum(1, keepdim=True) if renormalize else best.values
    weights = torch.zeros(5, 19).double().scatter(1, best.indices, weights) * (scales if scaled else 1)
    out = mixture.mix(x, logits, Routing(top_k, renormalize, scales), activation)
    expected = (mixture.in_float64(x, activation) * weights[..., None]).sum(1)
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(("form", "down_form"), [*pairwise(FORMATS + MINIFLOATS + FORMATS[:1])], ids=str)
def test_an_expert_has_the_bits_of_linear_glu_and_linear(kernels, form, down_form):
    mixture, x, logits = Mixture(kernels, 3, 150, 70, form, down_form), torch.randn(20, 150), torch.randn(20, 3)
    each = torch.stack([mixture.by_other_kernels(x, expert) for expert in range(3)])
    assert same_bits(mixture.mix(x, logits, Routing(1)), each[logits.argmax(1), range(20)])


@pytest.mark.parametrize("name", CPU_NAMES)
@pytest.mark.parametrize("form", [torch.bfloat16, (4, 32)], ids=str)
def test_mixing_ignores_the_batch_and_the_threads(name, form):
    """One thread takes the whole batch band by band, and three take it panel by panel."""
    mixture, x, logits = Mixture(back_end(name), 9, 300, 70, form), torch.randn(260, 300), torch.randn(260, 9)
    logits[:, 4] += 2  # more rows than two bands hold
    whole = mixture.mix(x, logits, Routing(4), kernels=back_end(name, threads=1))
    for size in 1, 2, 7, 30, 260:
        rows, kernels = torch.randperm(260)[:size], back_end(name, threads=1 + size % 3)
        assert same_bits(mixture.mix(x[rows], logits[rows], Routing(4), kernels=kernels), whole[rows])


@pytest.mark.parametrize(
    ("logits", "chosen"),
    [
        ([1, 1, 1, 1, 1], [0, 1]),
        ([0, 2, 1, 2, 2], [1, 3]),
        ([-1, -0.0, -0.0, 0.0, 0.0], [1, 2]),
        ([torch.nan, -5, -torch.nan, -5, -7], [1, 3]),
        ([torch.nan, torch.nan, 3, torch.nan, -torch.inf], [2]),
    ],
    ids=str,
)
def test_ties_go_to_the_lower_expert_and_nan_comes_last(kernels, logits, chosen):
    mixture, x = Mixture(kernels, 5, 10, 6), torch.randn(1, 10)
    out = mixture.mix(x, torch.tensor([logits]).float(), Routing(2))
    torch.testing.assert_close(out.double(), mixture.in_float64(x)[:, chosen].mean(1), rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_spoil_only_their_row(name, bad):
    mixture, x, logits = Mixture(back_end(name), 5, 10, 6), torch.randn(3, 10), torch.randn(3, 5)
    clean = mixture.mix(x, logits, Routing(3))
    logits[1] = bad
    out = mixture.mix(x, logits, Routing(3))
    assert same_bits(out[::2], clean[::2])
    assert out[1].isnan().all()


def test_a_replay_routes_by_what_the_logits_are_by_then_and_keeps_the_experts_alive(cpu):
    x, logits, out = torch.randn(4, 40), torch.zeros(4, 6), blank(4, 40)
    replay = cpu.capture(lambda: cpu.mix_experts(x, logits, Routing(2), Mixture(cpu, 6, 40, 8).experts, SILU, out))
    gc.collect()
    mixture = Mixture(cpu, 6, 40, 8)
    for _ in range(3):
        logits.normal_()
        replay()
        assert same_bits(out, mixture.mix(x, logits, Routing(2)))
