import pytest
import torch

from test_support.kernels import CACHES, FP8, Paged, rounds_attention, same_bits


def tolerance(kernels, dtype, head_dim):
    """test_tiles.py has the close bound for attention that rounds."""
    return 0.03 if rounds_attention(kernels, dtype, head_dim) else 1e-5


def causal_attention(queries, keys, values, head_dim, window=0):
    heads = (part.double().view(len(part), -1, head_dim).transpose(0, 1) for part in (queries, keys, values))
    seen = torch.ones(len(keys), len(keys), dtype=torch.bool).tril().triu(1 - (window or len(keys)))
    out = torch.nn.functional.scaled_dot_product_attention(*heads, seen, enable_gqa=True)
    return out.transpose(0, 1).flatten(1)


@pytest.mark.parametrize("dtype", CACHES, ids=str)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size"),
    [(1, 1, 2, 1), (9, 3, 64, 16), (2, 2, 80, 7), (4, 2, 22, 48), (50, 1, 8, 8), (2, 1, 128, 32)],
)
def test_attend_is_causal_attention_over_the_rounded_cache(kernels, dtype, heads, kv_heads, head_dim, block_size):
    lengths = [1, 70, 300]
    queries = [torch.randn(length, heads * head_dim) * 2 for length in lengths]
    keys, values = ([torch.randn(length, kv_heads * head_dim) for length in lengths] for _ in range(2))
    spans = [(2, 250, 263), (0, 0, 1), (1, 0, 70)]
    out = Paged(kernels, keys, values, block_size, kv_heads, dtype).attend(queries, spans)
    expected = [
        causal_attention(queries[sequence], keys[sequence].to(dtype), values[sequence].to(dtype), head_dim)[start:end]
        for sequence, start, end in spans
    ]
    torch.testing.assert_close(out.double(), torch.cat(expected), rtol=0, atol=tolerance(kernels, dtype, head_dim))


@pytest.mark.parametrize("dtype", CACHES, ids=str)
def test_a_later_rows_nan_never_reaches_an_earlier_row(kernels, dtype):
    queries, keys, values = torch.randn(3, 24, 32)
    keys[21:], values[21:] = torch.nan, torch.nan
    out = Paged(kernels, [keys], [values], 16, 1, dtype).attend([queries], [(0, 0, 24)])
    assert out[:21].isfinite().all()
    assert out[21:].isnan().all()


@pytest.mark.parametrize("window", [1, 3, 64, 101])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "block_size"), [(1, 1, 96, 16), (6, 2, 80, 7)])
def test_a_row_sees_only_its_window(kernels, window, heads, kv_heads, head_dim, block_size):
    queries, (keys, values) = torch.randn(240, heads * head_dim) * 2, torch.randn(2, 240, kv_heads * head_dim)
    paged = Paged(kernels, [keys], [values], block_size, kv_heads, torch.bfloat16)
    expected = causal_attention(queries, keys.bfloat16(), values.bfloat16(), head_dim, window)
    out = paged.attend([queries], [(0, 0, 240)], window)
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=tolerance(kernels, torch.bfloat16, head_dim))


def test_a_window_that_holds_the_context_changes_no_bit(kernels):
    queries, keys, values = torch.randn(3, 70, 16)
    paged, spans = Paged(kernels, [keys], [values], 16, 1, torch.float16), [(0, 0, 70)]
    assert same_bits(paged.attend([queries], spans, 70), paged.attend([queries], spans))


def test_a_nan_reaches_only_the_rows_whose_window_holds_it(kernels):
    queries, keys, values = torch.randn(3, 90, 32)
    keys[66], values[66] = torch.nan, torch.nan
    out = Paged(kernels, [keys], [values], 16, 1, torch.float32).attend([queries], [(0, 0, 90)], 5)
    assert out.isnan().any(dim=1).nonzero().flatten().tolist() == [66, 67, 68, 69, 70]


def test_huge_scores_pick_the_best_key(kernels):
    keys, values = torch.eye(16), torch.randn(16, 16)
    out = Paged(kernels, [keys], [values], 16, 1, torch.float32).attend([keys * 1e6], [(0, 0, 16)])
    assert torch.equal(out, values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_store_rounds_to_nearest_even(kernels, dtype):
    ties = 1 + torch.arange(64) * torch.finfo(dtype).eps / 2
    values = torch.cat([ties, -ties, torch.randn(2000) * torch.logspace(-9, 4, 2000)])[None]
    zeros = torch.zeros_like(values)
    out = Paged(kernels, [zeros], [values], 1, 1, dtype).attend([zeros], [(0, 0, 1)])
    assert torch.equal(out, values.to(dtype).float())


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(6, 2, 22), (2, 1, 512)])
def test_a_sink_is_one_more_score_that_is_not_scaled_and_has_no_value(kernels, heads, kv_heads, head_dim):
    queries, (keys, values) = torch.randn(1, 70, heads * head_dim), torch.randn(2, 1, 70, kv_heads * head_dim)
    sinks = torch.tensor([2.0, -1, 200, -torch.inf, 4, 0])[:heads]
    paged = Paged(kernels, keys, values, 16, kv_heads, torch.float32)
    out = paged.attend(queries, [(0, 0, 70)], scale=0.07, sinks=sinks)
    q, k, v = (each[0].double().unflatten(1, (-1, head_dim)).transpose(0, 1) for each in (queries, keys, values))
    k, v = (each.repeat_interleave(heads // kv_heads, dim=0) for each in (k, v))
    scores = q @ k.mT * 0.07 + torch.full((70, 70), -torch.inf).triu(1)
    weights = torch.cat([scores, sinks[:, None, None].expand(-1, 70, 1)], dim=2).softmax(2)[..., :-1]
    torch.testing.assert_close(out.double(), (weights @ v).transpose(0, 1).flatten(1), rtol=0, atol=2e-5)
    assert torch.equal(paged.attend(queries, [(0, 65, 66)], scale=0.07, sinks=sinks), out[65:66])


def test_an_fp8_cache_rounds_as_torch_does_and_stops_at_its_largest_value(kernels):
    levels = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (levels[1:] + levels[:-1]) / 2
    sizes = torch.cat(
        [levels, ties, ties.nextafter(levels[1:]), ties.nextafter(levels[:-1]), torch.tensor([470, 3e38])]
    )
    values = torch.cat([sizes, -sizes, torch.tensor([torch.inf, torch.nan])])[:, None].repeat(1, 2)
    zeros = torch.zeros_like(values)
    out = Paged(kernels, [zeros], [values], 16, 1, FP8).attend([zeros], [(0, 0, len(values))], window=1)
    assert torch.equal(out[:-2], values[:-2].clamp(-448, 448).to(FP8).float())
    assert out[-2:].isnan().all()
