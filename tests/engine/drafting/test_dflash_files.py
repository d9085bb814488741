"""A head that cannot draft for the target is refused with a sentence, from its config.json alone."""

import dataclasses

import pytest

from engine.config import SpeculativeConfig
from engine.drafting.planning import plan_draft
from engine.drafting.proposers.dflash.loader import dflash_spec
from engine.drafting.proposers.dflash.weights import load_dflash_weights
from engine.errors import StartupError
from engine.model.cache import block_bytes, shared_block_bytes
from test_support.dflash import LAYERS, MASK, write_tiny_dflash


def plan_with(rig, head, speculative=None, **settings):
    speculation = SpeculativeConfig(model=str(head), **speculative or {})
    config = dataclasses.replace(rig.plan.config, speculative_config=speculation, **settings)
    plan = dataclasses.replace(rig.plan, config=config)
    return dataclasses.replace(plan, draft=plan_draft(plan))


def load(rig, *arguments, **settings):
    plan = plan_with(rig, *arguments, **settings)
    return load_dflash_weights(dflash_spec(plan.draft), plan, rig.kernels, rig.weights)


@pytest.fixture
def head(rig, tmp_path):
    return write_tiny_dflash(tmp_path, rig.folder)


@pytest.mark.parametrize(
    ("layout", "keys", "cause"),
    [
        ("original", {"num_target_layers": 36}, "is for a model with 36 layers, but .* has 2"),
        ("original", {"hidden_size": 128}, "for a model with hidden_size 128 and vocab_size 544, but .* 64 and 544"),
        ("speculators", {"layers": {"vocab_size": 600}}, "vocab_size 600, but"),
        ("original", {"taps": (1, 2)}, r"reads the outputs of the layers \[0, 1\], but .* has 2 layers"),
        ("speculators", {"taps": (1, 9)}, r"reads the inputs of the layers \[1, 9\]"),
        ("original", {"dflash_config": {"target_layer_ids": [0]}}, "mask_token_id .* from 0 to 543, not None"),
        ("original", {"dflash_config": [MASK]}, "must be JSON objects"),
        ("original", {"block_size": 1}, "block_size .* from 2 to 128, not 1"),
        ("original", {"layer_types": ["sliding_attention"] * 2}, "sliding_window .* must be an integer"),
        ("original", {"architectures": ["DFlash2DraftModel"]}, "DFlash2DraftModel.*not supported"),
        ("original", {"projector_type": "domino"}, "projector_type to 'domino', which is not supported"),
        ("original", {"quantization_config": {"quant_method": "fp8"}}, "is quantized"),
        ("speculators", {"speculators_model_type": "dspark"}, "'dspark'; only eagle3 and dflash"),
    ],
)
def test_a_configuration_that_does_not_fit(rig, tmp_path, layout, keys, cause):
    with pytest.raises(StartupError, match=cause):
        plan_with(rig, write_tiny_dflash(tmp_path, rig.folder, layout, **keys))


def test_a_mask_in_a_file_of_its_own_is_not_ignored(rig, head):
    (head / "mask_embedding.pt").touch()
    with pytest.raises(StartupError, match=r"its own mask, in mask_embedding\.pt"):
        plan_with(rig, head)


def test_each_head_names_its_own_method(rig, head):
    with pytest.raises(StartupError, match="is a DFlash head; use dflash"):
        plan_with(rig, head, {"method": "eagle3"})
    with pytest.raises(StartupError, match="is an EAGLE-3 head; use eagle3"):
        plan_with(rig, rig.head, {"method": "dflash"})


def test_it_runs_on_one_rank(rig, head):
    with pytest.raises(StartupError, match="runs on one rank"):
        plan_with(rig, head, {"draft_tensor_parallel_size": 2}, tensor_parallel_size=2)


def test_the_block_size_may_stand_among_the_heads_own_keys(rig, tmp_path):
    own = {"mask_token_id": MASK, "target_layer_ids": [0], "block_size": 4}
    head = write_tiny_dflash(tmp_path, rig.folder, block_size=None, dflash_config=own)
    assert dflash_spec(plan_with(rig, head).draft).block == 4


def test_its_kv_counts_towards_every_block(rig, head):
    plan = plan_with(rig, head, block_size=16)
    own = 2 * 16 * LAYERS["num_hidden_layers"] * LAYERS["num_key_value_heads"] * LAYERS["head_dim"] * 2
    assert shared_block_bytes(plan) == block_bytes(plan.target, 16) + own


def test_the_targets_output_head_is_shared_unless_a_copy_would_be_narrower(rig, head):
    exact, rounded = (load(rig, head, {"quantization": name}) for name in ("none", "int4"))
    assert exact.head.matrix is rig.weights.head
    assert rounded.head.matrix.nbytes < rig.weights.head.nbytes / 2
    assert rounded.layers[0].gate_up.nbytes < exact.layers[0].gate_up.nbytes / 2
    assert exact.embedding is rounded.embedding is rig.weights.embedding


def test_dummy_weights_need_no_file(rig, head):
    (head / "model.safetensors").unlink()
    assert len(load(rig, head, load_format="dummy").layers) == 2
