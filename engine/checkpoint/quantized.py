"""GPTQ and AWQ checkpoints: their settings, their packed layouts, and cutting their matrices without rounding again."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from engine.checkpoint.spec import Quantization
from engine.checkpoint.tensors import Checkpoint
from engine.errors import StartupError
from forerun_kernels.protocol import Quantized

_GROUP_UNIT = 32  # the kernels' groups are multiples of this

# A suffix names another server's kernel for the same checkpoints.
_FLAGS: Mapping[str, str] = MappingProxyType({"gptq": "gptq", "gptq_marlin": "gptq", "awq": "awq", "awq_marlin": "awq"})


def parse_quantization(config_json: Mapping[str, Any], flag: str | None) -> Quantization | None:
    """The checkpoint decides, and `flag`, the value of --quantization, must agree with it."""
    if flag is not None and flag not in _FLAGS:
        raise StartupError(f"--quantization {flag} is not supported; use one of {', '.join(_FLAGS)}.")
    stored = config_json.get("quantization_config")
    if not stored:
        if flag is not None:
            raise StartupError(f"--quantization is {flag}, but the model's config.json has no quantization_config.")
        return None
    if not isinstance(stored, Mapping):
        raise StartupError(f"The model's quantization_config must be an object, not {stored!r}.")
    method = _choice(stored, ["quant_method"], ["gptq", "awq"], optional=False)
    if flag is not None and _FLAGS[flag] != method:
        raise StartupError(f"--quantization is {flag}, but the model is quantized with {method}.")
    _check_uniform(stored)
    _choice(stored, ["pack_dtype"], ["int32"])
    group_size = stored.get("group_size", 128)
    if type(group_size) is not int or (group_size != -1 and (group_size < 1 or group_size % _GROUP_UNIT)):
        raise _unsupported("group_size", group_size, f"-1 or a multiple of {_GROUP_UNIT}")
    if method == "awq":
        _choice(stored, ["version", "format"], ["gemm"])
        _choice(stored, ["backend"], ["autoawq", "auto"])
        _choice(stored, ["zero_point"], [True])
        return Quantization("awq", _choice(stored, ["bits"], [4]), group_size, act_order=False, zero_offset=0)
    _choice(stored, ["is_marlin_format"], [False])
    bits = _choice(stored, ["bits"], [4, 8], optional=False)
    first_version = _choice(stored, ["checkpoint_format", "format"], ["gptq", "gptq_v2"]) == "gptq"
    return Quantization("gptq", bits, group_size, bool(stored.get("desc_act")), zero_offset=int(first_version))


def read_quantized(
    checkpoint: Checkpoint, name: str, outputs: int, inputs: int, quantization: Quantization
) -> Quantized | None:
    """The projection `name`, or None if the checkpoint stores it unquantized."""
    if f"{name}.qweight" not in checkpoint:
        return None
    bits, per_word = quantization.bits, 32 // quantization.bits
    if outputs % per_word or (quantization.method == "gptq" and inputs % per_word):
        raise StartupError(f"config.json implies that {name} is {outputs} by {inputs}, which fills no whole words.")
    group_size = inputs if quantization.group_size == -1 else quantization.group_size
    count = -(-inputs // group_size)
    scales = checkpoint.read(f"{name}.scales", (count, outputs)).half()
    zeros = _fields(checkpoint.read_integers(f"{name}.qzeros", (count, outputs // per_word)), bits)
    # The offset was taken off modulo the field's size, so a zero point of 0 is stored as all ones.
    zeros = (zeros + quantization.zero_offset) & (2**bits - 1)
    groups = torch.arange(inputs) // group_size
    if quantization.method == "awq":
        words = checkpoint.read_integers(f"{name}.qweight", (inputs, outputs // per_word))
        codes, zeros = _interleave(_fields(words, bits)).T, _interleave(zeros)
    else:
        codes = _fields(checkpoint.read_integers(f"{name}.qweight", (inputs // per_word, outputs)).T, bits)
        if quantization.act_order or f"{name}.g_idx" in checkpoint:
            groups = checkpoint.read_integers(f"{name}.g_idx", (inputs,)).long()
    if groups.min() < 0 or groups.max() >= count:
        raise StartupError(f"{name}.g_idx names a group outside the {count} that config.json implies.")
    return _regroup(codes, scales.T, zeros.T, bits, groups, torch.arange(inputs))


def stack(parts: Sequence[Quantized]) -> Quantized:
    """Projections of one input as one matrix. GPTQ orders columns by that input, so theirs is the same order."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if any(part.group_size != first.group_size or not torch.equal(_order(part), _order(first)) for part in parts):
        raise StartupError("Projections of one input have different g_idx in this checkpoint, which is not supported.")
    codes, scales, zeros = (torch.cat([getattr(part, name) for part in parts]) for name in ("codes", "scales", "zeros"))
    return replace(first, codes=codes, scales=scales, zeros=zeros)


def take_outputs(weight: Quantized, rows: slice | Tensor) -> Quantized:
    return replace(weight, codes=weight.codes[rows], scales=weight.scales[rows], zeros=weight.zeros[rows])


def take_inputs(weight: Quantized, start: int, end: int) -> Quantized:
    order = _order(weight)
    kept = ((order >= start) & (order < end)).nonzero()[:, 0]
    codes, groups = _columns(weight.codes, kept), kept // weight.group_size
    return _regroup(codes, weight.scales, weight.zeros, weight.bits, groups, order[kept] - start)


def _choice(stored: Mapping[str, Any], keys: list[str], supported: list[Any], optional: bool = True) -> Any:
    """The setting that goes by these keys. If it is optional, the first supported value is its default."""
    key = next((key for key in keys if stored.get(key) is not None), keys[0])
    value = stored.get(key)
    if value is None and optional:
        return supported[0]
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        raise _unsupported(key, value, " or ".join(map(repr, supported)))
    return supported[supported.index(value)]


def _check_uniform(stored: Mapping[str, Any]) -> None:
    """`dynamic` maps patterns of names to settings of their own, or with "-:" leaves them unquantized."""
    dynamic = stored.get("dynamic") or {}
    if not isinstance(dynamic, Mapping) or not all(pattern.startswith("-:") for pattern in dynamic):
        raise _unsupported("dynamic", dynamic, "the same settings for every quantized projection")


def _unsupported(key: str, value: object, supported: str) -> StartupError:
    return StartupError(f"The model's quantization_config sets {key} to {value!r}, and only {supported} is supported.")


def _fields(words: Tensor, bits: int) -> Tensor:
    """int32 [rows, words] as uint8 [rows, words * 32 / bits], lowest bits first."""
    octets = words.flatten().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=2).flatten(1)


def _interleave(fields: Tensor) -> Tensor:
    """An AWQ word holds the even ones of eight outputs, and then the odd ones."""
    return fields.unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)


def _order(weight: Quantized) -> Tensor:
    return torch.arange(weight.inputs) if weight.order is None else weight.order.long()


def _is_run(index: Tensor, start: int) -> bool:
    return torch.equal(index, torch.arange(start, start + len(index)))


def _columns(codes: Tensor, index: Tensor) -> Tensor:
    """codes[:, index], with no copy if they are adjacent."""
    start = int(index[0])
    return codes[:, start : start + len(index)] if _is_run(index, start) else codes[:, index]


def _regroup(codes: Tensor, scales: Tensor, zeros: Tensor, bits: int, groups: Tensor, inputs: Tensor) -> Quantized:
    """Bring each group's columns together, given the group and the input of every column of `codes`.

    Unequal groups, as in a shard, are filled up with zero weights to whole units, and cut to one size.
    """
    present, counts = groups.unique(return_counts=True)
    filled = counts + -counts % _GROUP_UNIT
    size = math.gcd(*filled[:-1].tolist()) or int(filled[-1])
    filled[-1] = counts[-1]  # the last group may be short
    owner = torch.repeat_interleave(filled)  # of each new column, as an index into `present`
    place = torch.arange(len(owner)) - (filled.cumsum(0) - filled)[owner]
    padding = place >= counts[owner]
    source = groups.argsort(stable=True)[(counts.cumsum(0) - counts)[owner] + place.masked_fill(padding, 0)]
    group, codes, order = present[owner], _columns(codes, source), inputs[source]
    if padding.any():
        codes[:, padding] = zeros[:, group[padding]]
    kept = group[::size]
    return Quantized(codes, scales[:, kept], zeros[:, kept], bits, size, None if _is_run(order, 0) else order.int())
