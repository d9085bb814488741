"""A device's test at start-up, with the CPU's kernels in its place and one fault at a time."""

from types import SimpleNamespace

import pytest
import torch

from engine.config import Config, SpeculativeConfig
from engine.errors import StartupError
from engine.model.shard import Shard
from engine.ranks.rank import Rank
from engine.resolve import resolve
from engine.worker.self_test import check_device
from engine.worker.startup import start_worker
from forerun_kernels.cpu import CpuKernels
from forerun_kernels.protocol import KernelsUnavailable
from test_support.families import write_family

pytestmark = pytest.mark.usefixtures("pretend_gpu")


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """It has every kind of kernel."""
    folder = write_family(tmp_path_factory.mktemp("model"), "qwen3.5-moe", max_position_embeddings=256)
    settings = {"quantization": "int8", "num_gpu_blocks_override": 32, "max_num_batched_tokens": 64, "max_num_seqs": 4}
    CpuKernels()  # which chooses its instruction set before any fault is put in
    return resolve(Config(str(folder), kernels="cpu", speculative_config=SpeculativeConfig("none"), **settings))


def test_a_sound_device_starts(plan):
    assert start_worker(plan).capacity.blocks == 32


@pytest.mark.parametrize(
    ("kernel", "named"),
    [
        ("linear", "the product"),
        ("mix_experts", "the mixture of experts"),
        ("convolve", "the convolution"),
        ("delta_rule", "the delta rule"),
        ("attend", "attention"),
        ("embed", "the embedding"),
        ("rms_norm", "the norm"),
        ("norm_heads", "the heads' norm"),
        ("rotate", "(attention|the rotary embedding)"),
        ("rotate_and_store", "attention"),
        ("glu", "the activation"),
        ("scale", "scaling"),
        ("soft_cap", "the soft cap"),
        ("take_rows", "taking rows"),
    ],
)
def test_a_kernel_that_does_nothing_is_named(plan, monkeypatch, kernel, named):
    monkeypatch.setattr(CpuKernels, kernel, lambda *_: None)
    with pytest.raises(StartupError, match=f"self-test .* failed: {named} .*(differs|not finite).*--kernels cpu"):
        start_worker(plan)


def test_a_sampler_that_forgets_the_filters_is_named(plan, monkeypatch):
    sample = CpuKernels.sample

    def careless(kernels, logits, rows):
        return sample(kernels, logits, [row._replace(rule=rows[0].rule) for row in rows])

    monkeypatch.setattr(CpuKernels, "sample", careless)
    with pytest.raises(StartupError, match="the sampler differs"):
        start_worker(plan)


def test_a_product_that_sums_otherwise_only_in_long_passes_is_found_on_the_model(plan, monkeypatch):
    linear = CpuKernels.linear

    def uneven(kernels, x, matrix, out, add=False):
        linear(kernels, x, matrix, out, add)
        if len(x) > 512:
            out.copy_(out.nextafter(torch.tensor(9.0)))

    monkeypatch.setattr(CpuKernels, "linear", uneven)
    with pytest.raises(StartupError, match="other bits in a pass of 1 than in a long one"):
        start_worker(plan)


def test_a_graph_that_replays_nothing_is_found(plan, monkeypatch):
    monkeypatch.setattr(CpuKernels, "capture", lambda _, launch: launch() or (lambda: None))
    with pytest.raises(StartupError, match=r"other bits .*--enforce-eager"):
        start_worker(plan)


def test_a_sum_that_lacks_a_rank_is_named(plan):
    group = SimpleNamespace(shard=Shard(0, 2), add_up=lambda own, total: total.add_(own))
    with pytest.raises(StartupError, match="a sum across 2 ranks is wrong"):
        check_device(plan, Rank(CpuKernels(1), group))


def test_attention_is_checked_at_the_models_own_width(plan, monkeypatch):
    own, attend = next(mixer.head_dim for mixer in plan.target.mixers if hasattr(mixer, "head_dim")), CpuKernels.attend

    def wrong(kernels, queries, cache, rows, out, *others):
        attend(kernels, queries, cache, rows, out, *others)
        out.mul_(1 + (cache.head_dim == own and queries.shape[1] > own))

    monkeypatch.setattr(CpuKernels, "attend", wrong)
    with pytest.raises(StartupError, match="attention differs"):
        start_worker(plan)


def test_kernels_that_fail_once_the_weights_are_loaded_stop_the_start_in_a_sentence(plan, monkeypatch):
    def capture(*_):
        raise KernelsUnavailable("It could not be built.")

    monkeypatch.setattr(CpuKernels, "capture", capture)
    with pytest.raises(StartupError, match=r"^It could not be built\.$"):
        start_worker(plan)
