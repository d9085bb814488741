import pytest
import torch

from forerun_kernels.gpu import experts as mixing
from forerun_kernels.gpu.routing import dispatch
from forerun_kernels.gpu.tiles import SORT
from forerun_kernels.protocol import SILU, Activation, Routing
from forerun_kernels.select import load_kernels
from test_support.kernels import FLOATS, blank, ordered_weight, same_bits, stayed_inside, strided
from tests.kernels.gpu.weights import any_weight

FORMATS = [*FLOATS, (8, 64), (4, 32), ("e4m3", 128), ("e2m1", 16)]


def draw(count, hidden, width, form):
    """Each expert's weight and bias: the gates and ups, and the downs."""
    shapes = (2 * width, hidden), (hidden, width)
    return [[(any_weight(*shape, form), torch.randn(shape[0])) for _ in range(count)] for shape in shapes]


def group(kernels, weights):
    return kernels.group_experts(*([kernels.pack(*each) for each in matrices] for matrices in weights))


def mix(kernels, experts, x, logits, routing, activation=SILU):
    out = blank(*x.shape)
    kernels.mix_experts(strided(x), strided(logits), routing, experts, activation, out)
    assert stayed_inside(out)
    return out


def assert_close(out, expected, form):
    """The inputs of both products are rounded."""
    rounding = torch.finfo(form if form in FLOATS else torch.bfloat16).eps
    torch.testing.assert_close(out, expected, rtol=0, atol=max(rounding, 1e-5) * expected.abs().max().item())


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_experts_equal_the_reference_and_ignore_the_batch(kernels, reference, on_gpu, form):
    for count, top_k, rows, hidden, width in [
        (3, 2, 3, 70, 20),
        *[(32, 4, 512, 1100, 300), (512, 10, 70, 270, 96)] * on_gpu,
    ]:
        weights, routing = draw(count, hidden, width, form), Routing(top_k)
        x, logits, experts = torch.randn(rows, hidden), torch.randn(rows, count), group(kernels, weights)
        whole = mix(kernels, experts, x, logits, routing)
        assert_close(whole[-3:], mix(reference, group(reference, weights), x[-3:], logits[-3:], routing), form)
        for size in (1, 2, 5, 17, 65) if rows > 3 else (1,):
            chosen = rows - 1 - torch.arange(size)
            assert same_bits(mix(kernels, experts, x[chosen], logits[chosen], routing), whole[chosen])


@pytest.mark.parametrize("form", [torch.float32, ("e4m3", 128)], ids=str)
def test_a_crowded_expert_gives_the_same_bits_whoever_joins_its_parts(kernels, reference, monkeypatch, form):
    size = 270
    weights, routing = draw(2, size, size, form), Routing(1, renormalize=False)
    experts = group(kernels, weights)
    matrix = experts.downs.matrices[0]
    x, logits = torch.randn(matrix.tile.rows + 2, size), torch.rand(matrix.tile.rows + 2, 2) + torch.tensor([0, 1])
    x[1, 0] = torch.nan
    assert matrix.values.shape[1] > matrix.steps_for(mixing.EXPERT_PROGRAMS)
    alone = mix(kernels, experts, x[-1:], logits[-1:], routing)
    assert_close(alone, mix(reference, group(reference, weights), x[-1:], logits[-1:], routing), form)
    monkeypatch.setattr(mixing, "EXPERT_SPLIT", 0)  # as in a batch that fills the device by itself
    whole = mix(kernels, experts, x, logits, routing)
    assert whole.isnan().any(dim=1).nonzero().tolist() == [[1]]
    assert same_bits(whole[-1:], alone)


@pytest.mark.parametrize("renormalize", [True, False])
def test_ties_go_to_the_lower_expert_and_scales_follow_the_softmax(kernels, reference, renormalize):
    weights, x = draw(4, 8, 8, torch.float32), torch.randn(3, 8) * 3
    logits = torch.tensor([[1, 2, 1, 1], [-1, -0.0, 3, 0], [-torch.inf, -torch.inf, -torch.inf, 100]])
    rule = Routing(2, renormalize, torch.rand(4) + 0.5), Activation("clamped", 1.702, 2.0)
    assert_close(*(mix(each, group(each, weights), x, logits, *rule) for each in (kernels, reference)), torch.float32)


def test_a_row_may_have_more_experts_than_are_joined_at_a_time(kernels, reference):
    count = mixing.EXPERT_JOIN.rows + 1
    weights, inputs = draw(count, 8, 8, torch.float32), (torch.randn(1, 8), torch.rand(1, count), Routing(count))
    assert_close(*(mix(each, group(each, weights), *inputs) for each in (kernels, reference)), torch.float32)


def test_every_pair_lies_in_one_tile_of_its_expert_whatever_the_logits(on_gpu, monkeypatch):
    if not on_gpu:
        monkeypatch.setattr("forerun_kernels.gpu.routing.SORT", SORT._replace(columns=16))
    for rows, count, top_k in [(14, 9, 3), (3, 9, 2), *[(512, 512, 10), (2000, 32, 4), (3, 600, 8)] * on_gpu]:
        logits = torch.randn(rows, count) + torch.linspace(3, 0, count)
        logits[0], logits[1, ::2], logits[2, 1:] = torch.nan, torch.inf, -torch.inf
        routes = dispatch(logits.to(load_kernels("triton").device), Routing(top_k), 4)
        pairs, tiles = routes.pairs.tolist(), routes.tiles.tolist()
        found = sorted((pair, expert) for expert, start, end in tiles for pair in pairs[start:end])
        best = logits.argsort(descending=True, stable=True)[:, :top_k].flatten().tolist()
        assert found == list(enumerate(best))
        assert all(0 <= end - start <= 4 for _, start, end in tiles)
        assert sum(start < end for _, start, end in tiles) == sum(-(-best.count(each) // 4) for each in set(best))


def test_grouping_copies_no_weights_and_refuses_what_does_not_fit(kernels):
    gate_up, down = kernels.pack(torch.randn(64, 32)), kernels.pack(torch.randn(32, 32))
    experts = kernels.group_experts([gate_up], [down])
    assert experts.downs.addresses[0, 0] == down.values.data_ptr()
    for downs in [down, kernels.pack(torch.randn(32, 32).half())], [kernels.pack(ordered_weight(32, 32, (4, 32))[0])]:
        with pytest.raises(ValueError, match="must agree"):
            kernels.group_experts([gate_up] * len(downs), downs)
    with pytest.raises(ValueError, match="each expert needs"):
        kernels.group_experts([down], [down])
    with pytest.raises(ValueError, match="a logit for each expert"):
        mix(kernels, experts, torch.randn(1, 32), torch.randn(1, 2), Routing(1))


def test_a_captured_mixture_follows_new_logits(kernels):
    direct, routing = load_kernels("triton"), Routing(2)
    experts = group(kernels, draw(3, 8, 8, torch.float32))
    x, logits = torch.randn(2, 8), torch.tensor([[0.0, 1, 2], [1, 0, 2]])
    held_x, held_logits, out = (each.to(direct.device) for each in (x, -logits, torch.zeros(2, 8)))
    replay = direct.capture(lambda: direct.mix_experts(held_x, held_logits, routing, experts, SILU, out))
    held_logits.copy_(logits)
    replay()
    assert same_bits(out.cpu(), mix(kernels, experts, x, logits, routing))
