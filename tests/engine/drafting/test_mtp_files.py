"""How an MTP head is found, and what is said when it cannot draft."""

import json
import logging
import shutil

import pytest
from safetensors.torch import load_file, save_file

from deployments.settings.reading import read_keys
from engine.config import Config, SpeculativeConfig
from engine.errors import StartupError
from engine.local import LocalEngine
from engine.model.cache import block_bytes
from engine.resolve import resolve
from engine.worker.startup import start_worker
from forerun_kernels.host import HostPlatform
from test_support.families import write_family
from test_support.mtp import GemmaHead, load_target, rewrite, write_with_head


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_with_head(tmp_path_factory.mktemp("qwen"), "qwen3.5")


@pytest.fixture
def qwen(original, tmp_path):
    return shutil.copytree(original, tmp_path / "qwen")


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("gemma"), "gemma4", vocab_size=544)
    GemmaHead(load_target(folder), use_ordered_embeddings=True, num_centroids=34).save(folder / "assistant")
    return folder


def plan_of(folder, speculative=None, **settings):
    speculation = SpeculativeConfig(**{key: str(v) if key == "model" else v for key, v in (speculative or {}).items()})
    return resolve(Config(str(folder), speculative_config=speculation, **settings))


def model_drafts(plan, rig):
    outputs = LocalEngine(start_worker(plan, 1)).run([rig.request(max_tokens=4, ignore_eos=True)])["r"]
    return any("model" in output.drafted_by for output in outputs)


def strip(folder):
    rewrite(folder, lambda tensors: {name: each for name, each in tensors.items() if not name.startswith("mtp.")})


def write_index(folder, tensors, file_of):
    (folder / "model.safetensors").unlink()
    for file in set(map(file_of, tensors)):
        save_file({name: each for name, each in tensors.items() if file_of(name) == file}, folder / file)
    index = {"weight_map": {name: file_of(name) for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def test_auto_prefers_the_checkpoints_head_to_the_self_draft(original, rig, caplog):
    with caplog.at_level(logging.INFO, "forerun"):
        assert model_drafts(plan_of(original, {"adaptive": False, "num_speculative_tokens": 2}), rig)
    assert f"recycling; the MTP head of {original}" in caplog.text
    assert plan_of(original, {"method": "self"}).draft.method == "self"
    assert plan_of(original, {"model": original}).draft.method == "draft_model"


@pytest.mark.parametrize("prefix", ["", "model.", "model.language_model."])
def test_a_head_may_lie_in_a_file_of_its_own_and_under_a_longer_name(qwen, rig, prefix):
    tensors = {prefix * name.startswith("mtp.") + name: t for name, t in load_file(qwen / "model.safetensors").items()}
    write_index(qwen, tensors, lambda name: "model_mtp.safetensors" if "mtp." in name else "model-1.safetensors")
    assert model_drafts(plan_of(qwen, {"method": "mtp", "adaptive": False, "num_speculative_tokens": 1}), rig)


@pytest.mark.parametrize("stale_index", [False, True])
def test_without_its_tensors_auto_goes_on_and_mtp_fails(qwen, caplog, stale_index):
    names = list(load_file(qwen / "model.safetensors"))
    strip(qwen)
    if stale_index:
        (qwen / "model.safetensors").rename(qwen / "all.safetensors")
        index = {"weight_map": dict.fromkeys(names, "all.safetensors")}
        (qwen / "model.safetensors.index.json").write_text(json.dumps(index))
    assert plan_of(qwen).draft.method == "self"
    assert f"no MTP head. The weights of {qwen} have no mtp.* tensors" in caplog.text
    with pytest.raises(StartupError, match=r"have no mtp\.\* tensors"):
        plan_of(qwen, {"method": "mtp"})


def test_so_it_is_with_a_head_that_cannot_be_loaded(qwen, rig, caplog):
    rewrite(qwen, lambda tensors: {name: each for name, each in tensors.items() if name != "mtp.norm.weight"})
    assert not model_drafts(plan_of(qwen, {"adaptive": False}), rig)
    assert "lack the tensor mtp.norm.weight" in caplog.text
    with pytest.raises(StartupError, match=r"lack the tensor mtp\.norm\.weight"):
        start_worker(plan_of(qwen, {"method": "mtp"}), 1)


def test_dummy_weights_have_the_head_that_the_config_declares(qwen, gemma, rig):
    (qwen / "model.safetensors").unlink()
    eager = {"adaptive": False, "num_speculative_tokens": 2}
    for plan in (
        plan_of(qwen, eager, load_format="dummy"),
        plan_of(gemma, eager | {"method": "mtp", "model": gemma / "assistant"}, load_format="dummy"),
    ):
        assert plan.draft.method == "mtp"
        assert model_drafts(plan, rig)
    assert plan_of(qwen, load_format="dummy", hf_overrides={"mtp_num_hidden_layers": 0}).draft.method == "self"


def test_the_heads_kv_counts_in_the_budget_and_never_keeps_auto_from_starting(original, monkeypatch, caplog):
    size = block_bytes(plan_of(original).target, 160)  # the target has one layer of attention, as the head has
    assert start_worker(plan_of(original, kv_cache_memory_bytes=size), 1).capacity.blocks == 5
    assert plan_of(original, kv_cache_memory_bytes=size, max_model_len=160).draft.method == "self"
    with pytest.raises(StartupError, match="holds 5 blocks"):
        plan_of(original, {"method": "mtp"}, kv_cache_memory_bytes=size, max_model_len=160)
    monkeypatch.setattr(HostPlatform, "free_bytes", lambda _: 1 << 28)
    with caplog.at_level(logging.INFO, "forerun"):
        start_worker(plan_of(original, max_model_len=160), 1)
    assert "no MTP head, as it needs" in caplog.text


def test_a_head_that_does_not_fit_the_target_is_refused(original, gemma, folder, tmp_path):
    wider = write_family(tmp_path / "wider", "qwen3.5", hidden_size=96)
    for target, speculative, settings, named in (
        (folder, {}, {}, "has no MTP head"),
        (gemma, {}, {}, "set the speculative `model` to its assistant"),
        (original, {"model": folder}, {}, "use draft_model"),
        (wider, {"model": original}, {}, "is for hidden_size 64"),
        (original, {"draft_tensor_parallel_size": 2}, {"tensor_parallel_size": 2}, "rank 0 alone"),
        (original, {"model": gemma / "assistant"}, {}, "is the assistant of a model with hidden_size 64"),
        (gemma, {"model": gemma / "assistant"}, {"tensor_parallel_size": 2}, "cannot do so across ranks"),
        (gemma, {"model": gemma / "assistant", "method": "draft_model"}, {}, "is an MTP head; use mtp"),
    ):
        with pytest.raises(StartupError, match=named):
            plan_of(target, {"method": "mtp"} | speculative, **settings)
    with pytest.raises(StartupError, match="must name every token once"):  # a fresh one holds zeros
        start_worker(plan_of(gemma, {"model": gemma / "assistant"}), 1)


def test_vllms_spellings_mean_mtp():
    def method(name):
        return read_keys({"model": "m", "speculative_config": {"method": name}}).speculative_config.method

    assert {method(name) for name in ("mtp", "qwen3_next_mtp", "qwen3_5_mtp", "deepseek_mtp")} == {"mtp"}
