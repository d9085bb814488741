"""A head that cannot draft for the target is refused with a sentence."""

import json
import os
from fractions import Fraction

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.config import Config, SpeculativeConfig
from engine.drafting.proposers.eagle.loader import eagle_spec
from engine.drafting.proposers.eagle.weights import load_eagle_weights
from engine.errors import StartupError
from engine.model.shard import Shard
from engine.model.weights import load_weights
from engine.resolve import resolve
from test_support.eagle import TAPS, write_tiny_head


def load(rig, head, target=None, **settings):
    speculation = SpeculativeConfig(model=str(head), quantization="none")
    plan = resolve(Config(str(rig.folder), speculative_config=speculation, **settings))
    return load_eagle_weights(eagle_spec(plan.draft), plan, rig.kernels, target or rig.weights)


@pytest.fixture
def head(rig, tmp_path):
    return write_tiny_head(tmp_path, rig.folder, **{TAPS: [0, 1]})


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({}, r"reads the inputs of the layers \[2, 1, -1\], but .* has 2 layers"),
        ({"eagle_config": {TAPS: [0, 1]}}, r"reads the outputs of the layers \[0, 1\]"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ({"eagle_config": [1]}, "must be JSON objects"),
        ({"hidden_size": 128}, "for a model with hidden_size 128 and vocab_size 544"),
        ({"vocab_size": 600}, "vocab_size 600, but .* has 64 and 544"),
        ({"num_hidden_layers": 2}, "has 2 layers, and only one"),
        ({"draft_vocab_size": 545, TAPS: [0, 1]}, "draft_vocab_size .* from 1 to 544"),
        ({"fc_norm": True, "norm_before_fc": True, TAPS: [0, 1]}, "norm_before_fc to True, which is not supported"),
        ({"speculators_model_type": "medusa"}, "'medusa'; only eagle3"),
    ],
)
def test_a_configuration_that_does_not_fit(rig, tmp_path, keys, cause):
    with pytest.raises(StartupError, match=cause):
        load(rig, write_tiny_head(tmp_path, rig.folder, **keys))


@pytest.mark.parametrize("key", ["norm_before_fc", "fc_norm"])
def test_a_norm_that_the_configuration_does_not_name_is_not_ignored(rig, tmp_path, key):
    path = write_tiny_head(tmp_path, rig.folder, **{TAPS: [0, 1], key: True}) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: False}))
    with pytest.raises(StartupError, match=f"must set {key}"):
        load(rig, tmp_path)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, r"has no model\.safetensors or pytorch_model\.bin"),
        (lambda path: torch.save({"fc.weight": Fraction(1, 3)}, path), "holds more than tensors"),
        (lambda path: torch.save([torch.ones(1)], path), "must map names to tensors"),
        (lambda path: torch.save({"fc.weight": torch.ones(2, 2)}, path), r"has the shape \[2, 2\]"),
        (lambda path: torch.save({"fc.weight": torch.ones(64, 128, device="meta")}, path), "not a dense tensor"),
        (lambda path: torch.save({"fc.weight": torch.ones(64, 128).to_sparse()}, path), "not a dense tensor"),
        (lambda path: torch.save({}, path), r"lack the tensor fc\.weight"),
        (lambda path: path.write_bytes(b"PK\x03\x04" + bytes(40)), "truncated or damaged"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
    ],
)
def test_a_pickle_that_is_no_head(rig, head, write, cause):
    (head / "model.safetensors").unlink()
    write(head / "pytorch_model.bin")
    with pytest.raises(StartupError, match=cause):
        load(rig, head)


class MakesFolder:
    def __init__(self, path):
        self._path = str(path)

    def __reduce__(self):
        return os.makedirs, (self._path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_runs_no_code_whatever_the_environment_says(rig, head, monkeypatch, zipped):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    path, trace = head / "pytorch_model.bin", head / "trace"
    (head / "model.safetensors").unlink()
    torch.save({"fc.weight": MakesFolder(trace)}, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(StartupError, match="holds more than tensors"):
        load(rig, head)
    assert not trace.exists()
    torch.load(path, weights_only=False)
    assert trace.exists()


@pytest.mark.parametrize("d2t", [None, torch.zeros(7).long(), torch.full([200], 345), torch.full([200], -1)])
def test_a_map_of_tokens_that_is_missing_or_leaves_the_vocabulary(rig, head, d2t):
    tensors = load_file(head / "model.safetensors") | {"d2t": d2t}
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, head / "model.safetensors")
    with pytest.raises(StartupError, match=r"lack the tensor d2t|d2t of .* (has the shape|must map its 200 tokens)"):
        load(rig, head)


def test_the_targets_embedding_is_shared_unless_a_rank_has_only_part_of_it(rig, head):
    assert load(rig, head).embedding is rig.weights.embedding
    part = load_weights(rig.plan.target, rig.plan.config, rig.kernels, shard=Shard(0, 2))
    rows = torch.empty(2, 544, 64)
    for table, out in zip((rig.weights.embedding, load(rig, head, part).embedding), rows, strict=True):
        rig.kernels.embed(table, torch.arange(544, dtype=torch.int32), out)
    assert torch.equal(*rows)


def test_dummy_weights_need_no_file(rig, head):
    (head / "model.safetensors").unlink()
    assert load(rig, head, load_format="dummy").head.matrix.outputs == 200
