"""Rounds a checkpoint and writes it in the layouts of GPTQ and AWQ, with no code of the engine's."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

AWQ_FIELDS = [0, 2, 4, 6, 1, 3, 5, 7]  # which of eight outputs each field of a word holds


def quantize_checkpoint(folder, method, bits, group_size, act_order=False, *, version=1, symmetric=False, skip=()):
    """Returns two new folders beside `folder`: the quantized model, and one with its dequantized float32 weights.

    `version` is GPTQ's convention for zero points. Projections whose names end in one of `skip` stay unquantized.
    """
    folder = Path(folder)
    packed, plain = {}, {}
    for path in folder.glob("*.safetensors"):
        for key, tensor in load_file(path).items():
            name = key.removesuffix(".weight")
            if is_projection(key, tensor) and tensor.dim() == 2 and not name.endswith(skip):
                groups = input_groups(name, tensor.shape[1], group_size, act_order)
                codes, scales, zeros = _round(tensor.float(), groups, bits, symmetric)
                plain[key] = (codes - zeros[:, groups]) * scales[:, groups].float()
                stored = _awq(codes, zeros) if method == "awq" else _gptq(codes, zeros, groups, bits, version)
                packed |= {f"{name}.{kind}": part for kind, part in (stored | {"scales": scales.T}).items()}
            else:
                packed[key], plain[key] = tensor, tensor.float()
    settings = {"quant_method": method, "bits": bits, "group_size": group_size}
    if method == "awq":
        settings |= {"version": "gemm", "zero_point": True}
    else:
        settings |= {"desc_act": act_order, "sym": symmetric} | (
            {"checkpoint_format": "gptq_v2"} if version == 2 else {}
        )
    quantized = write_beside(folder, "quantized", packed, {"quantization_config": settings})
    return quantized, write_beside(folder, "dequantized", plain, {"dtype": "float32"})


def is_projection(key, tensor):
    """Whether it is one of the large matrices that checkpoints quantize, or those of all experts."""
    large = r"(_proj|in_proj_(qkvz|qkv|z)|\.w[123]|put_linear)(\.weight)?$"
    return tensor.dim() > 1 and re.search(large, key) is not None


def input_groups(name, inputs, group_size, act_order):
    """Each input's group. Projections of the same input get the same order, as they do from GPTQ."""
    seed = sum(name.rpartition(".")[0].encode()) + name.endswith(("o_proj", "down_proj"))
    ranks = torch.randperm(inputs, generator=torch.Generator().manual_seed(seed)) if act_order else torch.arange(inputs)
    return ranks // (inputs if group_size == -1 else group_size)


def _round(weight, groups, bits, symmetric):
    """Codes [outputs, inputs], and scales and zero points [outputs, groups]."""
    top, members = 2**bits - 1, [weight[:, groups == group] for group in range(groups.max() + 1)]
    low = torch.stack([member.amin(1) for member in members], 1).clamp(max=0)
    high = torch.stack([member.amax(1) for member in members], 1).clamp(min=0)
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / top).half().clamp(min=2**-24)
    zeros = torch.full_like(low, (top + 1) / 2) if symmetric else (-low / scales).round().clamp(0, top)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return codes.int(), scales, zeros.int()


def _words(fields, bits, order):
    """Packs along the last axis. Field i of a word, counting from its lowest bits, holds number order[i]."""
    words = torch.zeros_like(fields[:, :: len(order)])
    for field, number in enumerate(order):
        words |= fields[:, number :: len(order)] << field * bits
    return words


def _gptq(codes, zeros, groups, bits, version):
    order, stored_zeros = range(32 // bits), (zeros - 1) % 2**bits if version == 1 else zeros
    qweight, qzeros = _words(codes, bits, order).T, _words(stored_zeros.T, bits, order)
    return {"qweight": qweight, "qzeros": qzeros, "g_idx": groups.int()}


def _awq(codes, zeros):
    return {"qweight": _words(codes.T, 4, AWQ_FIELDS), "qzeros": _words(zeros.T, 4, AWQ_FIELDS)}


def write_beside(source, suffix, tensors, settings):
    folder = source.with_name(f"{source.name}-{suffix}")
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | settings))
    save_file({key: part.contiguous() for key, part in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    return folder
