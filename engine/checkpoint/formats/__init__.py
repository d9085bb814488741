"""Every format of quantized checkpoints, a line each. A format's file reads its settings and its tensors."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from engine.checkpoint.formats import awq, compressed_tensors, dummy, fp8, gptq, mxfp4
from engine.checkpoint.formats.settings import Settings, choice
from engine.checkpoint.formats.stored import StoredMatrix
from engine.checkpoint.quantized import Codes
from engine.checkpoint.spec import ROUNDINGS, Quantization
from engine.checkpoint.tensors import DummyCheckpoint
from engine.errors import StartupError

QUANTIZATION_KEYS = "quantization_config", "compression_config"  # the second is what compressed-tensors first wrote


class Format(NamedTuple):
    parse: Callable[[Settings], Quantization | None]  # None if no weight is quantized
    read: Callable[[StoredMatrix, Quantization], Codes | None]
    aliases: tuple[str, ...] = ()  # vLLM's other values of --quantization for the same checkpoints


FORMATS: Mapping[str, Format] = MappingProxyType(
    {
        "awq": Format(awq.parse, awq.read, ("auto_awq", "awq_marlin", "moe_wna16")),
        "compressed-tensors": Format(compressed_tensors.parse, compressed_tensors.read),
        "fp8": Format(fp8.parse, fp8.read),
        "gptq": Format(gptq.parse, gptq.read, ("auto_gptq", "gptq_marlin", "moe_wna16")),
        "mxfp4": Format(mxfp4.parse, mxfp4.read, ("gpt_oss_mxfp4",)),
    }
)


def parse_quantization(config_json: Settings, flag: str | None) -> Quantization | None:
    """The checkpoint decides, and `flag`, the value of --quantization, must agree with it or round it."""
    meant = [method for method, each in FORMATS.items() if flag in (None, method, *each.aliases)]
    if not meant and flag not in ROUNDINGS:
        raise StartupError(f"--quantization {flag} is not supported; use one of {', '.join([*ROUNDINGS, *FORMATS])}.")
    stored = next(filter(None, map(config_json.get, QUANTIZATION_KEYS)), None)
    if not stored:
        if flag is not None and flag not in ROUNDINGS:
            raise StartupError(
                f"--quantization is {flag}, but the model's config.json has no quantization_config; "
                f"{' or '.join(ROUNDINGS)} would round it at load."
            )
        return None
    if not isinstance(stored, Mapping):
        raise StartupError(f"The model's quantization_config must be an object, not {stored!r}.")
    method = choice(stored, ["quant_method"], list(FORMATS), optional=False)
    if meant and method not in meant:
        raise StartupError(f"--quantization is {flag}, but the model is quantized with {method}.")
    if (quantization := FORMATS[method].parse(stored)) and flag in ROUNDINGS:
        raise StartupError(
            f"--quantization {flag} rounds an unquantized model, but this one is quantized already, as {quantization}; "
            "drop the flag, or serve the original model."
        )
    return quantization


def read_quantized(matrix: StoredMatrix, quantization: Quantization) -> Codes | None:
    """None if the checkpoint stores it unquantized. The scales of integer codes keep their stored dtype."""
    read = dummy.read if isinstance(matrix.checkpoint, DummyCheckpoint) else FORMATS[quantization.method].read
    return read(matrix, quantization)
