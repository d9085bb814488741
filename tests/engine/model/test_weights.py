import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.errors import StartupError
from engine.model.decoder import Decoder, Span
from test_support.models import write_tiny_model
from test_support.quantized import quantize_checkpoint

BATCH = [Span(range(10, 40), 0, [0, 1], 30)]
NAME = "model.layers.1.self_attn.k_proj.weight"


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("tied", [True, False])
def test_memory_holds_what_the_checkpoint_does(tmp_path, load_decoder, tied):
    folder = write_tiny_model(tmp_path, tie_word_embeddings=tied, mlp_bias=True)
    stored = sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
    assert load_decoder(folder).weights.nbytes == stored


def test_no_file_stays_mapped(tmp_path, kernels, load_decoder):
    folder = write_tiny_model(tmp_path, attention_bias=True)
    decoder = load_decoder(folder, kernels)
    assert str(folder) not in Path("/proc/self/maps").read_text()
    assert decoder.forward(BATCH).isfinite().all()


@pytest.mark.parametrize(("bits", "tolerance"), [(8, 0.03), (4, 0.4)])
@pytest.mark.parametrize("tied", [True, False])
def test_rounding_at_load_equals_rounding_afterwards(tmp_path, kernels, load_decoder, bits, tolerance, tied):
    folder = write_tiny_model(tmp_path, tie_word_embeddings=tied, attention_bias=True, intermediate_size=100)
    full = load_decoder(folder, kernels)
    rounded = full.weights.quantized(kernels, bits)
    logits = Decoder(full.spec, rounded, full.cache, kernels, 512).forward(BATCH)
    assert torch.equal(logits, load_decoder(folder, kernels, bits=bits).forward(BATCH))
    assert 0 < (logits - full.forward(BATCH)).norm() / logits.norm() < tolerance
    assert rounded.nbytes < full.weights.nbytes / 2
    assert (rounded.head is rounded.embedding) == tied


def test_dummy_weights_need_no_file_and_repeat(tmp_path, kernels, load_decoder):
    folder = write_tiny_model(tmp_path, dtype="float16", mlp_bias=True, vocab_size=20_000)
    (folder / "model.safetensors").unlink()
    first, second = (load_decoder(folder, kernels, load_format="dummy").forward(BATCH) for _ in range(2))
    assert torch.equal(first, second)
    assert 0.5 < first.std() < 2


def test_pickled_weights_are_never_loaded(folder, load_decoder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=r"no model\.safetensors .*pickled"):
        load_decoder(folder)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_named(folder, load_decoder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(StartupError, match=r"model\.safetensors is truncated"):
        load_decoder(folder)


def test_a_git_lfs_pointer_is_recognised(folder, load_decoder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with pytest.raises(StartupError, match="git lfs pull"):
        load_decoder(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(NAME), f"lack the tensor {NAME}"),
        (lambda tensors: tensors.update({NAME: torch.zeros(64, 32)}), rf"{NAME} .* \[64, 32\], .* \[32, 64\]"),
        (lambda tensors: tensors.update({NAME: tensors[NAME].to(torch.int8)}), f"{NAME} .* quantized"),
        (lambda tensors: tensors.update({NAME: tensors[NAME].to(torch.float8_e4m3fn)}), f"{NAME} .* quantized"),
    ],
)
def test_a_bad_tensor_is_named(folder, load_decoder, change, message):
    rewrite(folder, change)
    with pytest.raises(StartupError, match=message):
        load_decoder(folder)


def test_a_missing_shard_is_named(tmp_path, load_decoder):
    folder = write_tiny_model(tmp_path, shards=2)
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(StartupError, match="has no model-00002-of-00002"):
        load_decoder(folder)


@pytest.mark.parametrize("shards", [None, {NAME: "../model.safetensors"}, {NAME: "pytorch_model.bin"}, {NAME: 1}])
def test_an_index_may_name_only_safetensors_beside_it(tmp_path, load_decoder, shards):
    folder = write_tiny_model(tmp_path, shards=2)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with pytest.raises(StartupError, match="must map tensors to safetensors files"):
        load_decoder(folder)


def test_a_worker_does_not_import_transformers():
    code = "import sys, engine.worker.startup; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[3])


def test_a_checkpoint_that_quantizes_only_some_of_a_stacked_matrix_is_refused(folder, load_decoder):
    quantized, _ = quantize_checkpoint(folder, "gptq", 4, 32, skip=("k_proj",))
    with pytest.raises(StartupError, match=r"only some of .*k_proj"):
        load_decoder(quantized)


def test_dummy_weights_of_a_quantized_model_are_as_narrow_as_its_own(folder, load_decoder):
    quantized, _ = quantize_checkpoint(folder, "awq", 4, 32)
    real, dummy = (load_decoder(quantized, load_format=kind).weights.layers[0] for kind in ("auto", "dummy"))
    assert dummy.feed_forward.body.down.nbytes == real.feed_forward.body.down.nbytes
