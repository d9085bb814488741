"""Tokens and logprobs are bit-identical to those of the request run alone with speculation off."""

from functools import partial

import pytest

from engine.drafting.proposers.copier import Copier
from engine.drafting.proposers.lookup import LookupProposer
from engine.drafting.proposers.model import ModelProposer
from engine.drafting.registry import LABELS
from engine.model import inputs
from engine.model.decoder import Decoder
from forerun_kernels.reference import ReferenceKernels
from forerun_kernels.select import load_kernels
from test_support.engine import Rig, accepted, drafted
from test_support.families import HYBRIDS, MODELS, write_family
from test_support.formats import FORMATS, write_quantized
from test_support.models import with_outliers
from test_support.sameness import check_sameness


@pytest.mark.parametrize("first_seed", range(0, 240, 60))
def test_nothing_around_a_request_changes_its_answer(rig, first_seed):
    runs = [check_sameness(rig, seed) for seed in range(first_seed, first_seed + 60)]

    outputs = [output for each, _ in runs for output in each]
    assert {name for output in outputs for name in output.drafted_by} == set(LABELS)
    assert any(output.draft_rows > 10 > len(output.drafted_by) > 2 for output in outputs)
    assert 0 < accepted(outputs) < drafted(outputs)
    assert any(events.preemptions for _, events in runs)
    assert any(events.cache_hits for _, events in runs)


@pytest.mark.parametrize("types", [{"dtype": "float16"}, {"dtype": "float32"}, {"kv_cache_dtype": "fp8"}], ids=str)
def test_it_holds_in_the_other_dtypes(tmp_path, types):
    rig = Rig(tmp_path, **types)
    for seed in range(1000, 1015):
        check_sameness(rig, seed)


@pytest.mark.parametrize("name", MODELS)
def test_it_holds_for_every_family(tmp_path, name):
    rig, first = Rig(tmp_path, write=partial(write_family, name=name)), 100 * list(MODELS).index(name)
    runs = [check_sameness(rig, seed) for seed in range(first, first + (40 if name in HYBRIDS else 8))]

    outputs = [output for each, _ in runs for output in each]
    assert 0 < accepted(outputs) < drafted(outputs)
    assert name not in HYBRIDS or any(events.preemptions for _, events in runs)
    assert name not in HYBRIDS or any(events.cache_hits for _, events in runs)


@pytest.mark.parametrize("name", FORMATS)
def test_it_holds_for_every_format(tmp_path, name):
    rig, outputs = Rig(tmp_path, write=partial(write_quantized, name=name)), []
    for draw in range(20):
        outputs += check_sameness(rig, 5000 + 20 * list(FORMATS).index(name) + draw)[0]
        if draw >= 3 and 0 < accepted(outputs) < drafted(outputs):
            break
    assert 0 < accepted(outputs) < drafted(outputs)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("name", ["smollm3", "qwen3-next"])
def test_it_holds_for_a_target_that_is_rounded_at_load(tmp_path, name, quantization):
    def write(folder, **keys):
        return with_outliers(write_family(folder, name, **keys), 64)

    rig = Rig(tmp_path, write=write, quantization=quantization)
    outputs = [output for seed in range(6000, 6006) for output in check_sameness(rig, seed)[0]]
    assert 0 < accepted(outputs) < drafted(outputs)
    assert (rig.weights.layers[1].mixer.body.qkv.order is not None) == (quantization == "int4")


def test_it_holds_on_the_reference_kernels(tmp_path):
    rig = Rig(tmp_path, load_kernels("reference"))
    for seed in range(2000, 2003):
        check_sameness(rig, seed)


class WithHead(Rig):
    """Every drawn engine has an EAGLE-3 head and the smallest cache. The oracle's names no proposers, and has none."""

    def engine(self, proposers=None, model=None, **options):
        if proposers is None:
            return super().engine(**options)
        blocks = -(-(options["max_model_len"] - 1) // options["block_size"])
        return super().engine(proposers, "eagle", **options | {"blocks": blocks})


@pytest.mark.parametrize("target", [{}, {"write": partial(write_family, name="qwen3.5")}], ids=["llama", "hybrid"])
def test_it_holds_with_an_eagle_head(tmp_path, target):
    rig = WithHead(tmp_path, **target)
    runs = [check_sameness(rig, seed) for seed in range(3000, 3030)]

    outputs = [output for each, _ in runs for output in each]
    assert any("model" in output.drafted_by[: output.accepted] for output in outputs)
    assert any(events.preemptions for _, events in runs)
    assert any(events.cache_hits for _, events in runs)


@pytest.mark.parametrize(("kind", "method"), [(Copier, "guess"), (LookupProposer, "end"), (ModelProposer, "guess")])
def test_the_property_fails_when_a_proposer_crashes(rig, monkeypatch, kind, method):
    monkeypatch.setattr(kind, method, lambda *_: 1 / 0)
    with pytest.raises(AssertionError, match="an error was logged"):
        list(map(check_sameness, [rig] * 20, range(20)))


def test_a_seed_repeats_every_draft_adaptive_ones_too(rig):
    first, second = ([check_sameness(rig, seed)[0] for seed in range(20)] for _ in range(2))
    assert first == second


class SplitSums(ReferenceKernels):
    """Sums a product in two halves when it has several rows, as tuned libraries do."""

    def linear(self, x, matrix, out, add=False):
        if len(x) == 1:
            return super().linear(x, matrix, out, add)
        first = x.clone()
        first[:, x.shape[1] // 2 :] = 0
        super().linear(first, matrix, out, add)
        return super().linear(x - first, matrix, out, add=True)


def test_the_property_fails_when_the_order_of_a_sum_depends_on_the_batch(tmp_path):
    rig = Rig(tmp_path, SplitSums())
    with pytest.raises(AssertionError, match=r"seed \d+, request"):
        list(map(check_sameness, [rig] * 3, range(2000, 2003)))


def test_the_property_fails_when_attention_takes_ancestors_in_another_order(tmp_path, monkeypatch):
    """The same keys and values, so only the rounding differs. The CPU's kernels would refuse such a path."""
    rig, trace = Rig(tmp_path, ReferenceKernels()), inputs.trace_paths

    def reordered(*arguments):
        positions, detours = trace(*arguments)
        return positions, [(*detour[-2::-1], *detour[-1:]) for detour in detours]

    monkeypatch.setattr(inputs, "trace_paths", reordered)
    with pytest.raises(AssertionError, match=r"seed \d+, request"):
        list(map(check_sameness, [rig] * 60, range(60)))


def test_the_property_fails_when_an_accepted_branch_stays_in_its_slots(rig, monkeypatch):
    monkeypatch.setattr(Decoder, "move", lambda *_: None)
    with pytest.raises(AssertionError, match=r"seed \d+, request"):
        list(map(check_sameness, [rig] * 60, range(60)))
