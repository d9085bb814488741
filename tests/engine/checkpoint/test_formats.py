"""Every quantized format, against transformers on the weights that the format's own library dequantizes."""

import json

import pytest
import torch

from engine.checkpoint.formats import parse_quantization
from engine.errors import StartupError
from engine.model.decoder import Span
from forerun_kernels.select import load_kernels
from test_support.families import HYBRIDS, oracle_logprobs, write_family
from test_support.formats import FORMATS, family_for, write_format
from test_support.quantized import quantize_checkpoint

TOKENS = torch.randint(400, (24,), generator=torch.Generator().manual_seed(0)).tolist()
CASES = [
    *((family_for(name), name) for name in FORMATS),
    *(("qwen3-next", name) for name in ("gptq", "w4a16", "fp8-block", "nvfp4")),
    *(("qwen3.5-moe", name) for name in ("awq", "fp8", "mixed")),
    *(("granite-moe", name) for name in ("w8a8", "fp8-dynamic")),
    ("phi4-mini", "w4a16-act-order"),
    ("mixtral", "fp8-tensor"),
    ("gemma3", "w4a16"),
    ("gemma4-moe", "nvfp4"),
]


def logprobs(decoder):
    return decoder.forward([Span(TOKENS, 0, [3, 1], len(TOKENS))]).log_softmax(-1)


@pytest.mark.parametrize(("family", "name"), CASES)
def test_logprobs_agree(tmp_path, load_decoder, family, name):
    """The C++ kernels round the inputs of a quantized matrix, which may tip a token's choice of experts."""
    quantized, dequantized = write_format(write_family(tmp_path / "model", family), name)
    expected = oracle_logprobs(dequantized, TOKENS)
    exact = load_decoder(quantized, load_kernels("reference"))
    torch.testing.assert_close(logprobs(exact), expected, atol=2e-3, rtol=0)
    error = (logprobs(load_decoder(quantized, load_kernels("cpu", threads=1))) - expected).abs().median()
    assert error < (0.25 if family in HYBRIDS else 0.05)  # the logprobs spread over 2.5


def test_gptq_as_qwen_publishes_it_for_its_hybrids(tmp_path, load_decoder):
    """It names no version, yet its zero points have no offset. Some patterns in `dynamic` change nothing."""
    skip = "q_proj", "k_proj", "v_proj", "o_proj", "out_proj", "in_proj_qkv", "in_proj_z"
    original = write_family(tmp_path / "model", "qwen3.5-moe")
    quantized, dequantized = quantize_checkpoint(original, "gptq", 4, 32, version=2, symmetric=True, skip=skip)
    config = json.loads((path := quantized / "config.json").read_text())
    del config["quantization_config"]["checkpoint_format"]
    config["quantization_config"]["dynamic"] = {"lm_head": {}, "model.language_model.embed_tokens": {}, "-:.*attn": {}}
    path.write_text(json.dumps(config))
    decoder = load_decoder(quantized, load_kernels("reference"))
    torch.testing.assert_close(logprobs(decoder), oracle_logprobs(dequantized, TOKENS), atol=2e-3, rtol=0)
    assert decoder.spec.quantization.ignore == ("lm_head", "re:.*attn")


@pytest.mark.parametrize("name", FORMATS)
def test_weights_stay_small_and_dummy_ones_are_as_large(tmp_path, load_decoder, name):
    quantized, dequantized = write_format(write_family(tmp_path / "model", family_for(name)), name)
    stored, dummy = load_decoder(quantized), load_decoder(quantized, load_format="dummy")
    assert stored.weights.nbytes < 0.8 * load_decoder(dequantized).weights.nbytes
    assert dummy.weights.nbytes == pytest.approx(stored.weights.nbytes, rel=0.1)
    assert logprobs(dummy).isfinite().all()


@pytest.mark.parametrize(
    ("outer", "weights", "message"),
    [
        ({}, {"num_bits": 3}, "num_bits to 3"),
        ({}, {"group_size": 20}, "group_size to 20"),
        ({}, {"dynamic": True}, "dynamic to True"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparsity_config"),
        ({"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}}, {}, "transform_config"),
        ({"ignore": ["re:("]}, {}, "a valid regular expression"),
    ],
)
def test_what_compressed_tensors_can_say_and_no_kernel_can_do_is_refused_by_name(outer, weights, message):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    stored = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups} | outer
    with pytest.raises(StartupError, match=message):
        parse_quantization({"quantization_config": stored}, None)


def test_settings_that_disagree_with_the_tensors_are_an_error_that_names_one(tmp_path, load_decoder):
    quantized, _ = write_format(write_family(tmp_path / "model", "granite"), "fp8")
    config = json.loads((path := quantized / "config.json").read_text())
    config["quantization_config"]["weight_block_size"] = [32, 32]
    path.write_text(json.dumps(config))
    with pytest.raises(StartupError, match="weight_scale_inv"):
        load_decoder(quantized)
