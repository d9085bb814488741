import pytest
import torch

from forerun_kernels.gpu import attention
from forerun_kernels.gpu.tiles import ATTENTION, ATTENTION_JOIN, SEGMENT
from forerun_kernels.protocol import KernelsUnavailable, Rows
from test_support.kernels import CACHES, FLOATS, FP8, Paged, blank, ints, same_bits, strided

TILES = [(FP8 if dtype == torch.uint8 else dtype, widest) for dtype, widest in ATTENTION]


class Context:
    """One sequence in shuffled blocks, with NaN in every other slot. Written directly, since it may be long."""

    def __init__(self, kernels, keys, values, dtype, block_size):
        length, kv_heads, head_dim = keys.shape
        blocks = length // block_size + 2
        self.kernels, self.table = kernels, torch.randperm(blocks)
        self.cache = kernels.new_cache(blocks, block_size, kv_heads, head_dim, dtype)
        slots = self.table[torch.arange(length) // block_size], torch.arange(length) % block_size
        for stored, new in (self.cache.keys, keys), (self.cache.values, values):
            image = torch.full(stored.shape, torch.nan)
            image[slots] = new
            stored.view(dtype).copy_(image.to(dtype))

    def attend(self, queries, *spans, window=0, scale=None, sinks=None):
        """Each span, (start, end), is a sequence of its own in the batch. queries has a row for each position."""
        places = [(position, sequence) for sequence, span in enumerate(spans) for position in range(*span)]
        positions, sequences = map(ints, zip(*places, strict=True))
        out = blank(len(positions), queries.shape[1])
        rows = Rows(positions, sequences, ints(self.table.repeat(len(spans), 1)))
        self.kernels.attend(queries[positions], self.cache, rows, out, window, scale, sinks)
        return out


def draw(length, heads, kv_heads, head_dim, dtype):
    queries = (torch.randn(length, heads * head_dim) * 2).to(torch.bfloat16 if dtype == FP8 else dtype).float()
    return queries, *torch.randn(2, length, kv_heads, head_dim)


def assert_close(out, expected, dtype):
    """The softmax's weights are rounded to the cache's dtype, or for FP8 to bfloat16."""
    dtype = torch.bfloat16 if dtype == FP8 else dtype
    torch.testing.assert_close(out, expected, rtol=0, atol=max(2 * torch.finfo(dtype).eps, 2e-5))


@pytest.mark.parametrize(("dtype", "widest"), TILES, ids=str)
def test_attend_equals_the_reference_and_ignores_the_batch(kernels, reference, on_gpu, dtype, widest):
    if widest > 128 and not on_gpu:
        pytest.skip("the interpreter takes wide heads on a short context")
    shapes = [(3, 1, widest - 8), *[(28, 4, widest), (4, 4, widest)] * on_gpu]
    for heads, kv_heads, head_dim in shapes:
        queries, keys, values = draw(SEGMENT + 4, heads, kv_heads, head_dim, dtype)
        spans = (SEGMENT - 2, SEGMENT + 2), (0, 2), (62, 65)  # across a segment's end, and a tile's of keys and of rows
        whole = Context(kernels, keys, values, dtype, 16).attend(queries, *spans)
        assert_close(whole, Context(reference, keys, values, dtype, 16).attend(queries, *spans), dtype)
        apart = Context(kernels, keys, values, dtype, 5).attend(queries, (63, 64), (SEGMENT - 1, SEGMENT), (64, 65))
        assert same_bits(apart, whole[[7, 1, 8]])


@pytest.mark.parametrize(("dtype", "widest"), [key for key in TILES if key[1] > 128], ids=str)
def test_a_wide_head_equals_the_reference_and_ignores_the_batch(kernels, reference, dtype, widest):
    queries, keys, values = draw(34, 2, 1, widest - 8, dtype)
    ours, expected = (Context(each, keys, values, dtype, 16) for each in (kernels, reference))
    whole = ours.attend(queries, (32, 34))
    assert_close(whole, expected.attend(queries, (32, 34)), dtype)
    assert same_bits(ours.attend(queries, (33, 34)), whole[1:])


def test_a_scale_and_sinks_equal_the_reference_and_ignore_the_batch(kernels, reference):
    queries, keys, values = draw(SEGMENT + 1, 4, 2, 8, torch.float16)
    options = {"window": 9, "scale": 0.2, "sinks": torch.tensor([2.0, -torch.inf, 200.0, 0.5])}
    ours, expected = (Context(each, keys, values, torch.float16, 16) for each in (kernels, reference))
    spans = (0, 2), (SEGMENT, SEGMENT + 1)
    whole = ours.attend(queries, *spans, **options)
    assert_close(whole, expected.attend(queries, *spans, **options), torch.float16)
    assert same_bits(ours.attend(queries, (1, 2), **options), whole[1:2])


@pytest.mark.parametrize(("window", "head_dim"), [(2, 80), (SEGMENT - 61, 96)])
def test_a_window_equals_the_reference_and_ignores_the_batch(kernels, reference, window, head_dim):
    queries, keys, values = draw(SEGMENT + 5, 2, 1, head_dim, torch.bfloat16)
    keys[3:50], values[3:50] = torch.nan, torch.nan  # in no row's window
    spans = (SEGMENT - 1, SEGMENT + 5), (0, 3)  # the windows' starts cross a segment's end, or a tile's of keys
    whole, expected = (
        Context(each, keys, values, torch.bfloat16, 16).attend(queries, *spans, window=window)
        for each in (kernels, reference)
    )
    assert_close(whole, expected, torch.bfloat16)
    apart = Context(kernels, keys, values, torch.bfloat16, 5).attend(queries, (SEGMENT + 4, SEGMENT + 5), window=window)
    assert same_bits(apart, whole[5:6])


def test_a_context_may_go_round_the_lanes_more_than_once(kernels, reference, on_gpu):
    length = ATTENTION_JOIN.rows * SEGMENT + 70
    queries, keys, values = draw(length, 2, 1, 8, torch.float16)
    values[-70:] *= 50
    span = length - 2, length
    context = Context(kernels, keys, values, torch.float16, 16)
    out = context.attend(queries, span)
    expected = Context(reference, keys, values, torch.float16, 16).attend(queries, span)
    torch.testing.assert_close(out, expected, rtol=2e-3, atol=2e-3)
    windowed = Context(reference, keys, values, torch.float16, 16).attend(queries, span, window=100)
    torch.testing.assert_close(context.attend(queries, span, window=100), windowed, rtol=2e-3, atol=5e-2)
    if on_gpu:
        assert same_bits(context.attend(queries, (length - 5000, length))[-2:], out)


def test_taking_rows_in_slabs_changes_no_bit(kernels, monkeypatch):
    queries, keys, values = draw(5, 1, 1, 8, torch.float16)
    context, options = (
        Context(kernels, keys, values, torch.float16, 2),
        {"window": 3, "scale": 1.0, "sinks": torch.ones(1)},
    )
    whole = context.attend(queries, (2, 5), (0, 2), **options)
    monkeypatch.setattr(attention, "ATTENTION_SUMS", 2 * 8)
    assert same_bits(context.attend(queries, (2, 5), (0, 2), **options), whole)


def test_a_group_may_have_more_heads_than_a_tile_has_rows(kernels, reference):
    queries, keys, values = draw(3, 36, 2, 8, torch.float32)
    ours, expected = (
        Context(each, keys, values, torch.float32, 2).attend(queries, (2, 3)) for each in (kernels, reference)
    )
    assert_close(ours, expected, torch.float32)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_store_rounds_to_nearest_even_into_its_rows_slots(kernels, reference, dtype):
    ties = 1 + torch.arange(40) * torch.finfo(dtype).eps / 2
    keys, values = torch.cat([ties, -ties, torch.randn(6160) * torch.logspace(-4, 4, 6160)]).view(2, 3, 1040)
    rows = Rows(ints([1, 2, 0]), ints([1, 1, 0]), ints([[1, 9], [2, 0]]))
    ours, expected = (each.new_cache(3, 2, 13, 80, dtype) for each in (kernels, reference))
    for each, cache in (kernels, ours), (reference, expected):
        cache.keys.zero_()
        cache.values.zero_()
        each.store(keys, values, cache, rows)
    assert torch.equal(ours.keys.cpu(), expected.keys)
    assert torch.equal(ours.values.cpu(), expected.values)


@pytest.mark.parametrize("spoiled", [0, 1], ids=["key", "value"])
def test_a_later_rows_nan_never_reaches_an_earlier_row(kernels, spoiled):
    queries, *stored = torch.randn(3, 4, 8)
    stored[spoiled][2, 5] = torch.nan
    out = Paged(kernels, [stored[0]], [stored[1]], 1, 1, torch.bfloat16).attend([queries], [(0, 0, 4)])
    assert out[:2].isfinite().all()
    assert out[2:].isnan().all()


@pytest.mark.parametrize("head_dim", [22, 520])
def test_a_head_that_no_tile_fits_is_refused(kernels, head_dim):
    with pytest.raises(KernelsUnavailable, match=f"this model's is {head_dim}"):
        kernels.new_cache(1, 1, 1, head_dim, torch.float16)


@pytest.mark.parametrize(("dtype", "turned"), list(zip(CACHES, [16, 4, 10, 16], strict=True)), ids=str)
def test_rotating_and_storing_at_once_equals_the_reference(kernels, reference, dtype, turned):
    heads, values, cos_sin = torch.randn(3, 36 * 16), torch.randn(3, 2 * 16), torch.randn(6, turned)
    rows, results = Rows(ints([5, 0, 1]), ints([0, 0, 0]), ints([[1, 0]])), []
    for each in kernels, reference:
        own, cache = strided(heads), each.new_cache(2, 4, 2, 16, dtype)
        each.rotate_and_store(own, strided(values), cos_sin, cache, rows)
        stored = (side.cpu().view(dtype).float().flatten(0, 1)[[1, 4, 5]] for side in cache[:2])
        results.append([own[:, :-32], *stored])
    assert all(map(torch.equal, *results))


def test_an_fp8_cache_holds_what_the_references_does_and_its_nan_spoils_only_the_rows_that_see_it(kernels, reference):
    levels = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (levels[1:] + levels[:-1]) / 2
    sizes = torch.cat([levels, ties, ties.nextafter(levels[1:]), ties.nextafter(levels[:-1]), torch.full((7,), 470)])
    values = torch.stack([sizes, -sizes, sizes, sizes]).reshape(8, 256)
    values[5, 0], zeros = torch.inf, torch.zeros(8, 256)
    ours, expected = (
        Paged(each, [zeros], [values], 16, 2, FP8).attend([zeros], [(0, 0, 8)], window=1)
        for each in (kernels, reference)
    )
    assert ours.isnan().any(dim=1).nonzero().tolist() == [[5]]
    assert torch.equal(ours[[0, 1, 2, 3, 4, 6, 7]], expected[[0, 1, 2, 3, 4, 6, 7]])
