"""compressed-tensors, which llm-compressor writes: integers, FP8 and FP4, with a scheme for each group of modules."""

from dataclasses import replace

import torch
from torch import Tensor

from engine.checkpoint.formats import settings
from engine.checkpoint.formats.settings import Settings, choice, section, unsupported
from engine.checkpoint.formats.stored import EXPONENTS, StoredMatrix, fields, integers, read_e4m3
from engine.checkpoint.formats.targets import scheme_for
from engine.checkpoint.quantized import Codes
from engine.checkpoint.spec import Quantization, Scheme
from engine.checkpoint.tensors import FLOATS
from engine.errors import StartupError
from forerun_kernels.protocol import Minifloats, Quantized

_LAYOUTS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
)
_FOLDED = "weight_input", "weight_output"  # transforms that the stored weights have undergone already


def parse(stored: Settings) -> Quantization | None:
    _check_only_quantized(stored)
    named = section(stored, "config_groups")
    groups = [section(named, name) for name in named]
    schemes = tuple(_scheme(group, stored) for group in groups if group.get("weights"))
    ignore = settings.targets("ignore", stored.get("ignore"))
    if any(group.get("input_activations") or group.get("output_activations") for group in groups):
        settings.log_unused("activations")
    if stored.get("kv_cache_scheme"):
        settings.log_unused("the KV cache")
    return Quantization("compressed-tensors", schemes, ignore) if schemes else None


def read(matrix: StoredMatrix, quantization: Quantization) -> Codes | None:
    """The tensors tell whether it is quantized, since `ignore` leaves out modules of no target's class."""
    if not matrix.has("_packed") and matrix.dtype() in FLOATS:
        return None
    schemes = quantization.schemes
    if (scheme := schemes[0] if len(schemes) == 1 else scheme_for(matrix.name, quantization)) is None:
        raise StartupError(f"{matrix.name} is quantized, but is among the targets of none of the config_groups.")
    if scheme.kind == "int":
        return _read_integers(matrix, scheme)
    return read_e4m3(matrix, scheme, "_scale") if scheme.bits == 8 else _read_e2m1(matrix, scheme)


def _check_only_quantized(stored: Settings) -> None:
    if (layout := section(stored, "sparsity_config").get("format", "dense")) != "dense":
        raise unsupported("the format of sparsity_config", layout, "'dense'")
    if experts := stored.get("moe_sparsity_config"):
        raise unsupported("moe_sparsity_config", experts, "null")
    transforms = section(section(stored, "transform_config"), "config_groups")
    for name in transforms:
        places = section(transforms, name).get("apply")
        if not isinstance(places, list) or not all(type(p) is dict and p.get("location") in _FOLDED for p in places):
            raise unsupported(f"{name} of transform_config", places, "a transform that is folded into the weights")


def _scheme(group: Settings, stored: Settings) -> Scheme:
    choice(group if group.get("format") else stored, ["format"], list(_LAYOUTS))
    weights = section(group, "weights")
    choice(weights, ["dynamic"], [False])
    integer, bits = choice(weights, ["type"], ["int", "float"]) == "int", choice(weights, ["num_bits"], [8, 4])
    symmetric = choice(weights, ["symmetric"], [True, False] if integer else [True])
    order = choice(weights, ["actorder"], [False, "weight", "static", *([True, "group", "dynamic"] if integer else [])])
    targets, size = settings.targets("targets", group.get("targets")), weights.get("group_size")
    scheme = Scheme("int" if integer else "fp", bits, symmetric=symmetric, targets=targets)
    if not integer and bits == 4:
        size = choice(weights, ["group_size"], [16, 32], optional=False)
        choice(weights, ["strategy"], ["tensor_group" if size == 16 else "group"])
        return replace(scheme, kind="nvfp" if size == 16 else "mxfp", group_size=size)
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    match choice(
        {"strategy": weights.get("strategy") or implied}, ["strategy"], ["tensor", "channel", "group", "block"]
    ):
        case "tensor":
            return replace(scheme, block_outputs=-1)
        case "group":
            return replace(scheme, group_size=settings.group_size(size), act_order=order in (True, "group", "dynamic"))
        case "block":
            outputs, inputs = settings.block(weights, "block_structure")
            return replace(scheme, group_size=inputs, block_outputs=outputs)
    return scheme


def _read_integers(matrix: StoredMatrix, scheme: Scheme) -> Quantized:
    outputs, inputs, bits = matrix.outputs, matrix.inputs, scheme.bits
    if matrix.has("_packed"):
        codes = fields(matrix.read("_packed", (outputs, -(-inputs * bits // 32)), torch.int32), bits)[:, :inputs]
    else:
        codes = _unsigned(matrix, matrix.read("", (outputs, inputs), torch.int8), bits)
    g_idx = matrix.read("_g_idx", (inputs,), torch.int32) if scheme.act_order or matrix.has("_g_idx") else None
    if g_idx is not None and not scheme.act_order and (g_idx == -1).all():  # made, and never filled in
        g_idx = None
    return integers(matrix, scheme, codes, matrix.read_blocks("_scale", scheme, *FLOATS), _zeros(matrix, scheme), g_idx)


def _zeros(matrix: StoredMatrix, scheme: Scheme) -> Tensor:
    outputs, groups, bits = matrix.outputs, matrix.grid(scheme)[1], scheme.bits
    if scheme.symmetric and not matrix.has("_zero_point"):
        return torch.full((outputs, groups), 2 ** (bits - 1), dtype=torch.uint8)
    if matrix.dtype("_zero_point") != torch.int32:
        return _unsigned(matrix, matrix.read_blocks("_zero_point", scheme, torch.int8), bits)
    words = matrix.read("_zero_point", (-(-outputs * bits // 32), groups), torch.int32)
    return fields(words.T, bits)[:, :outputs].T


def _unsigned(matrix: StoredMatrix, signed: Tensor, bits: int) -> Tensor:
    """int8 as packed fields have it, raised by half of their range."""
    codes = signed.view(torch.uint8) + 2 ** (bits - 1)
    if bits < 8 and int(codes.max()) >> bits:
        raise StartupError(f"{matrix.name} holds integers of more than the {bits} bits that config.json gives.")
    return codes


def _read_e2m1(matrix: StoredMatrix, scheme: Scheme) -> Minifloats:
    """bfloat16 holds both kinds of scale exactly. NVFP4's global scale divides, and becomes that of every row."""
    codes = fields(matrix.read("_packed", (matrix.outputs, -(-matrix.inputs // 2)), torch.uint8), 4)[:, : matrix.inputs]
    if scheme.kind == "mxfp":
        scales, row_scales = matrix.read_scales("_scale", scheme, *EXPONENTS), torch.ones(matrix.outputs)
    else:
        scales, whole = matrix.read_scales("_scale", scheme, torch.float8_e4m3fn), Scheme("fp", 32, -1, -1)
        row_scales = 1 / matrix.read_scales("_global_scale", whole, *FLOATS)[:, 0]
        if not row_scales.isfinite().all():
            raise StartupError(f"{matrix.weight_name}_global_scale is zero.")
    return Minifloats(codes, scales.bfloat16(), row_scales, 4, scheme.group_size)
