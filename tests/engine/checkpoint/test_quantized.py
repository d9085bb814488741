"""GPTQ and AWQ checkpoints, against the same models with their weights dequantized."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from engine.checkpoint.formats import parse_quantization, read_quantized
from engine.checkpoint.formats.stored import StoredMatrix
from engine.checkpoint.quantized import take_inputs
from engine.checkpoint.spec import Quantization, Scheme
from engine.checkpoint.tensors import StoredCheckpoint
from engine.config import Config
from engine.errors import StartupError
from engine.model.decoder import Span
from engine.model.shard import Shard
from engine.model.weights import load_weights
from engine.resolve import resolve
from forerun_kernels.protocol import Quantized
from forerun_kernels.reference.matrix import dequantize
from forerun_kernels.select import load_kernels
from test_support.kernels import ordered_weight, random_weight
from test_support.models import write_tiny_model
from test_support.quantized import quantize_checkpoint

FORMATS = {
    "gptq 4": {"method": "gptq", "bits": 4, "group_size": 128, "symmetric": True},
    "gptq 8": {"method": "gptq", "bits": 8, "group_size": 32},
    "gptq 4, act-order": {"method": "gptq", "bits": 4, "group_size": 64, "act_order": True},
    "gptq 8, act-order, v2": {"method": "gptq", "bits": 8, "group_size": 128, "act_order": True, "version": 2},
    "gptq 4, one group, v2": {"method": "gptq", "bits": 4, "group_size": -1, "version": 2},
    "awq": {"method": "awq", "bits": 4, "group_size": 64},
    "awq, in part": {"method": "awq", "bits": 4, "group_size": -1, "skip": ("down_proj",)},
}
TOKENS = torch.randint(400, (24,), generator=torch.Generator().manual_seed(0)).tolist()
GPTQ, AWQ = {"quant_method": "gptq", "bits": 4}, {"quant_method": "awq", "bits": 4}


@pytest.fixture(scope="module", params=FORMATS)
def folders(request, tmp_path_factory):
    """The quantized model and the dequantized one."""
    shape = {"hidden_size": 192, "num_attention_heads": 6, "intermediate_size": 328}
    original = write_tiny_model(tmp_path_factory.mktemp("quantized") / "model", "qwen2", **shape)
    return quantize_checkpoint(original, **FORMATS[request.param])


def weights_of(folder, kernels, shard):
    config = Config(model=str(folder))
    return load_weights(resolve(config).target, config, kernels, shard=shard)


@pytest.mark.parametrize(("backend", "tolerance"), [("reference", 1e-4), ("cpu", 0.5)])
def test_logprobs_agree_with_transformers_on_the_dequantized_weights(folders, load_decoder, backend, tolerance):
    """The C++ kernels round a quantized matrix's inputs to 8 bits."""
    oracle = AutoModelForCausalLM.from_pretrained(folders[1], dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        expected = oracle(torch.tensor([TOKENS])).logits[0].log_softmax(-1)
    logits = load_decoder(folders[0], load_kernels(backend, threads=1)).forward([Span(TOKENS, 0, [3, 1], len(TOKENS))])
    torch.testing.assert_close(logits.log_softmax(-1), expected, rtol=0, atol=tolerance)
    assert (logits.log_softmax(-1) - expected).abs().mean() < tolerance / 8


def test_a_rows_bits_do_not_depend_on_how_the_sequence_is_cut(folders, load_decoder):
    decoder = load_decoder(folders[0], load_kernels("cpu", threads=1))
    whole = decoder.forward([Span(TOKENS, 0, [0, 1], len(TOKENS))]).clone()
    for start, end in (0, 1), (1, 20), (20, 24):
        assert torch.equal(decoder.forward([Span(TOKENS[start:end], start, [3, 2], end - start)]), whole[start:end])


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_shard_stays_quantized_and_is_exactly_that_of_the_dequantized_weights(folders, size):
    kernels = load_kernels("reference")
    for shard in Shard(0, size).peers:
        ours, expected = (weights_of(folder, kernels, shard).layers[1] for folder in folders)
        for part, name in ("mixer", "qkv"), ("mixer", "output"), ("feed_forward", "gate_up"), ("feed_forward", "down"):
            assert torch.equal(*(getattr(getattr(layer, part).body, name).widened() for layer in (ours, expected)))
        assert isinstance(ours.mixer.body.output.weight, Quantized)


@pytest.mark.parametrize("make", [random_weight, ordered_weight])
@pytest.mark.parametrize(("start", "end"), [(0, 300), (0, 1), (7, 9), (5, 299), (96, 260), (128, 256), (130, 200)])
def test_inputs_can_be_cut_anywhere(make, start, end):
    torch.manual_seed(0)
    weight, values = make(5, 300, (4, 128))
    part = take_inputs(weight, start, end)
    assert part.group_size % 32 == 0
    assert torch.equal(dequantize(part), values[:, start:end].float())
    assert torch.equal(dequantize(weight), values.float())


def test_a_cut_between_groups_needs_no_order_and_no_more_scales():
    part = take_inputs(random_weight(5, 600, (4, 128))[0], 256, 600)
    assert (part.order, part.group_size, part.codes.shape, part.scales.shape) == (None, 128, (5, 344), (5, 3))


def read_words(folder, settings, qweight, qzeros):
    """An 8 by 8 projection with scales of 1."""
    words = {"p.qweight": qweight, "p.qzeros": [[qzeros]]}
    tensors = {name: torch.tensor(rows, dtype=torch.uint32).view(torch.int32) for name, rows in words.items()}
    save_file(tensors | {"p.scales": torch.ones(1, 8).half()}, path := folder / "words.safetensors")
    quantization = parse_quantization({"quantization_config": settings}, None)
    return dequantize(read_quantized(StoredMatrix(StoredCheckpoint("words", [path]), "p", 8, 8), quantization))


@pytest.mark.parametrize(
    ("name", "zeros"), [("gptq", [1, 2, 3, 4, 5, 6, 0, 8]), ("gptq_v2", [0, 1, 2, 3, 4, 5, 15, 7])]
)
def test_a_gptq_word_holds_eight_inputs_from_its_lowest_bits(tmp_path, name, zeros):
    weight = read_words(tmp_path, GPTQ | {"checkpoint_format": name}, [[0xFEDCBA98] * 8], 0x7F543210)
    assert torch.equal(weight, torch.arange(8.0, 16) - torch.tensor(zeros)[:, None])


def test_an_awq_word_holds_the_even_outputs_and_then_the_odd(tmp_path):
    weight = read_words(tmp_path, AWQ, [[0xFEDCBA98]] * 8, 0x00010000)
    assert weight.T.tolist() == [[8, 12 - 1, 9, 13, 10, 14, 11, 15]] * 8


@pytest.mark.parametrize(
    ("stored", "flag", "expected"),
    [
        (None, None, None),
        (
            GPTQ | {"desc_act": True, "dynamic": {"-:.*down": {}}},
            "gptq_marlin",
            Quantization("gptq", (Scheme("int", 4, 128, act_order=True),), ("lm_head", "re:.*down"), 1),
        ),
        (
            GPTQ | {"bits": 8, "group_size": -1, "format": "gptq_v2"},
            None,
            Quantization("gptq", (Scheme("int", 8),), ("lm_head",)),
        ),
        (
            AWQ | {"group_size": 64, "version": "GEMM"},
            "awq",
            Quantization("awq", (Scheme("int", 4, 64),), ("lm_head",)),
        ),
    ],
)
def test_settings_are_read_in_each_spelling(stored, flag, expected):
    assert parse_quantization({"quantization_config": stored}, flag) == expected


@pytest.mark.parametrize(
    ("stored", "flag", "message"),
    [
        (GPTQ, "quark", "--quantization quark is not supported"),
        (GPTQ, "awq", "quantized with gptq"),
        (None, "gptq", "no quantization_config"),
        ("gptq", None, "must be an object"),
        ({"quant_method": "bitsandbytes"}, None, "quant_method to 'bitsandbytes'"),
        ({"quant_method": "gptq"}, None, "bits to None"),
        (GPTQ | {"bits": 3}, None, "bits to 3"),
        (GPTQ | {"group_size": 16}, None, "group_size to 16"),
        (GPTQ | {"checkpoint_format": "marlin"}, None, "checkpoint_format to 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, None, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, None, "pack_dtype"),
        (GPTQ | {"dynamic": {"+:.*down": {"bits": 8}}}, None, "dynamic"),
        (AWQ | {"bits": 8}, None, "bits to 8"),
        (AWQ | {"version": "gemv"}, None, "version to 'gemv'"),
        (AWQ | {"backend": "llm-awq"}, None, "backend"),
        (AWQ | {"zero_point": False}, None, "zero_point"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(stored, flag, message):
    with pytest.raises(StartupError, match=message):
        parse_quantization({"quantization_config": stored}, flag)


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda groups: groups + 1, "outside the 2"), (lambda groups: 1 - groups, "different g_idx")],
)
def test_groups_that_cannot_be_served_are_refused(folder, load_decoder, damage, message):
    quantized, _ = quantize_checkpoint(folder, "gptq", 4, 32, act_order=True)
    tensors, name = load_file(quantized / "model.safetensors"), "model.layers.0.self_attn.k_proj.g_idx"
    save_file(tensors | {name: damage(tensors[name])}, quantized / "damaged")
    (quantized / "damaged").replace(quantized / "model.safetensors")
    with pytest.raises(StartupError, match=message):
        load_decoder(quantized)
