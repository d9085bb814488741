"""A tiny checkpoint in each quantized format, rounded and dequantized by the format's own library where it has one.

Every projection's inputs must be a multiple of 32, and on several ranks so must each rank's part of them.
"""

import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, dequantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from compressed_tensors.utils.match import match_targets
from safetensors.torch import load_file
from torch.nn.functional import pad
from transformers import FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from test_support.families import write_family
from test_support.quantized import input_groups, is_projection, quantize_checkpoint, write_beside


def write_format(folder, name):
    """Returns two folders beside `folder`: the quantized model, and one with its dequantized float32 weights.

    `mxfp4` is for gpt-oss alone, and the others are for any family.
    """
    return FORMATS[name](Path(folder))


def family_for(name):
    """One with dense layers and experts, where the format allows it."""
    return "gpt-oss" if name == "mxfp4" else "qwen3-moe"


def write_quantized(folder, name, **keys):
    """A tiny model in that format, as `Rig` takes it."""
    return write_format(write_family(folder, family_for(name), **keys), name)[0]


def scheme(preset, *targets, **changes):
    """One of compressed-tensors' presets, with other settings for its weights."""
    made = preset_name_to_scheme(preset, list(targets or ["Linear"]))
    made.weights = QuantizationArgs(**made.weights.model_dump(exclude_unset=True) | changes)
    made.format = infer_module_format(torch.nn.Linear, made).value
    return made


def compressed_tensors(*schemes, act_order=False, head=False, scale_dtype=torch.bfloat16):
    """`act_order` is for the first scheme. The library has dropped it, so its columns are shuffled here."""

    def write(folder):
        by_target, ignore = {target: each for each in schemes for target in each.targets}, []
        transposed = _is_gpt_oss(folder)

        def quantize(key, tensor):
            name, embeds = key.removesuffix(".weight"), "embed_tokens." in key
            module = (torch.nn.Embedding if embeds else torch.nn.Linear)(1, 1, device="meta")
            wanted = is_projection(key, tensor) or embeds or (head and name == "lm_head")
            if (
                not wanted
                or (transposed and tensor.dim() == 3)
                or not (found := match_targets(name, module, by_target))
            ):
                ignore.extend([name] * (tensor.dim() == 2 and not embeds))
                return None
            own = by_target[found[0]]
            g_idx = input_groups(name, tensor.shape[-1], 32, True) if act_order and own is schemes[0] else None
            return _each_expert(partial(_compress, scheme=own, scale_dtype=scale_dtype, g_idx=g_idx), tensor)

        folders = _rewrite(folder, quantize, {})
        layouts = {each.format for each in schemes}
        config = QuantizationConfig(
            config_groups={f"group_{index}": each for index, each in enumerate(schemes)},
            format="mixed-precision" if len(layouts) > 1 else layouts.pop(),
            quantization_status="compressed",
            ignore=ignore,
        )
        ModelCompressor(config).update_config(folders[0])
        if act_order:
            written = json.loads((path := folders[0] / "config.json").read_text())
            written["quantization_config"]["config_groups"]["group_0"]["weights"]["actorder"] = "group"
            path.write_text(json.dumps(written))
        return folders

    return write


def fp8(block, suffix, **settings):
    """By transformers' own conversions, which need whole blocks."""
    config = FineGrainedFP8Config(weight_block_size=block, **settings)
    quantizer = SimpleNamespace(quantization_config=config)

    def convert(weight):
        rows, columns = weight.shape
        whole = pad(weight, (0, -columns % block[1], 0, -rows % block[0])) if block else weight
        codes, scales = Fp8Quantize(quantizer).convert({"p.weight": whole}).values()
        values = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
        return {"": codes[:rows, :columns], suffix: scales if block else scales.squeeze()}, values[:rows, :columns]

    def write(folder):
        small = ["in_proj_a", "in_proj_b", "in_proj_ba", "mlp.gate", "shared_expert_gate", "router"]
        stored = config.to_dict() | {"modules_to_not_convert": small}
        return _rewrite(
            folder, lambda key, tensor: is_projection(key, tensor) and _each_expert(convert, tensor), stored
        )

    return write


def mxfp4(folder):
    """transformers dequantizes it. Its rounding needs a GPU, so that is compressed-tensors'."""
    assert _is_gpt_oss(folder), "only gpt-oss comes in this format"

    def quantize(key, tensor):
        if tensor.dim() < 3:
            return None
        parts, _ = _each_expert(partial(_compress, scheme=scheme("MXFP4A16")), tensor.transpose(1, 2))
        blocks, scales = parts["_packed"].unflatten(2, (-1, 16)), parts["_scale"]
        return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    small = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return _rewrite(folder, quantize, Mxfp4Config(small).to_dict())


_CHANNEL = {"strategy": "channel", "group_size": None}
FORMATS = {
    "gptq": partial(quantize_checkpoint, method="gptq", bits=4, group_size=32),
    "awq": partial(quantize_checkpoint, method="awq", bits=4, group_size=32),
    "w4a16": compressed_tensors(scheme("W4A16", group_size=32, actorder="weight")),
    "w4a16-asymmetric": compressed_tensors(scheme("W4A16_ASYM", group_size=32), head=True),
    "w4a16-act-order": compressed_tensors(
        scheme("W4A16", group_size=32),
        scheme("W4A16", r"re:.*(\.experts\.|put_linear)", group_size=32),
        act_order=True,
    ),
    "w8a16-channel": compressed_tensors(scheme("W8A16", symmetric=False, **_CHANNEL)),
    "w8a8": compressed_tensors(scheme("W8A8"), head=True),
    "w8a8-tensor": compressed_tensors(scheme("W8A8", strategy="tensor", symmetric=False)),
    "fp8-static": compressed_tensors(scheme("FP8")),
    "fp8-dynamic": compressed_tensors(scheme("FP8_DYNAMIC"), head=True),
    "fp8-block": compressed_tensors(scheme("FP8_BLOCK", block_structure=[48, 64])),
    "nvfp4": compressed_tensors(scheme("NVFP4"), head=True),
    "mxfp4a16": compressed_tensors(scheme("MXFP4A16")),
    "mxfp8": compressed_tensors(scheme("MXFP8")),
    "mixed": compressed_tensors(
        scheme("NVFP4A16"),
        scheme("FP8_DYNAMIC", "re:.*_attn"),
        scheme("W8A16", "model.layers.1.self_attn.o_proj", "Embedding", group_size=32),
    ),
    "fp8": fp8((64, 64), "_scale_inv"),
    "fp8-ue8m0": fp8((32, 32), "_scale_inv", scale_fmt="ue8m0"),
    "fp8-tensor": fp8(None, "_scale", activation_scheme="static"),
    "mxfp4": mxfp4,
}


def _is_gpt_oss(folder):
    return json.loads((folder / "config.json").read_text()).get("model_type") == "gpt_oss"


def _rewrite(folder, quantize, settings):
    """`quantize` gives a tensor's parts by suffix and its dequantized values, or nothing if it stays as it is."""
    packed, plain = {}, {}
    for path in folder.glob("*.safetensors"):
        for key, tensor in load_file(path).items():
            parts, values = quantize(key, tensor.float()) or ({"": tensor}, tensor)
            packed |= {key + suffix: part for suffix, part in parts.items()}
            plain[key] = values.float()
    quantized = write_beside(folder, "quantized", packed, {"quantization_config": settings})
    return quantized, write_beside(folder, "dequantized", plain, {"dtype": "float32"})


def _each_expert(convert, tensor):
    if tensor.dim() == 2:
        return convert(tensor)
    parts, values = zip(*map(convert, tensor), strict=True)
    return {suffix: torch.stack([each[suffix] for each in parts]) for suffix in parts[0]}, torch.stack(values)


def _compress(weight, scheme, scale_dtype=torch.bfloat16, g_idx=None):
    args, (rows, columns) = scheme.weights, weight.shape
    if g_idx is not None:
        weight = weight[:, (order := g_idx.argsort())]
    height, width = args.block_structure or (rows if args.strategy == "tensor" else 1, args.group_size or columns)
    blocks = pad(weight, (0, -columns % width, 0, -rows % height)).unflatten(0, (-1, height)).unflatten(2, (-1, width))
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    state = {"weight": weight}
    if args.strategy == "tensor":
        low, high = low.flatten(), high.flatten()
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scales, state["weight_zero_point"] = calculate_qparams(low, high, args, state.get("weight_global_scale"))
    state["weight_scale"] = scales if args.scale_dtype else scales.to(scale_dtype)
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    stored = compressor.compress(state, scheme)
    # The library dequantizes in its scales' dtype, and NVFP4 in bfloat16, which would round the products.
    scales = stored["weight_scale"]
    if args.strategy == "tensor_group":
        codes = unpack_fp4_from_uint8(stored["weight_packed"], rows, columns, torch.float32)
        values = dequantize(codes, scales.float(), args=args, global_scale=stored["weight_global_scale"])
    else:
        wide = {"weight_scale": scales.float()} if scales.is_floating_point() else {}
        values = compressor.decompress(stored | wide, scheme)["weight"]
    if g_idx is not None:
        codes = unpack_from_int32(stored["weight_packed"], args.num_bits, weight.shape)[:, order.argsort()]
        stored |= {"weight_packed": pack_to_int32(codes, args.num_bits), "weight_g_idx": g_idx.int()}
        values = values[:, order.argsort()]
    return {key.removeprefix("weight"): part for key, part in stored.items()}, values
