"""Checked values of a quantization_config."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from engine.checkpoint.quantized import GROUP_UNIT
from engine.errors import StartupError

logger = logging.getLogger("forerun.model")

Settings = Mapping[str, Any]


def choice(stored: Settings, keys: list[str], supported: list[Any], optional: bool = True) -> Any:
    """The setting that goes by these keys. If it is optional, the first supported value is its default."""
    key = next((key for key in keys if stored.get(key) is not None), keys[0])
    value = stored.get(key)
    if value is None and optional:
        return supported[0]
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        raise unsupported(key, value, " or ".join(map(repr, supported)))
    return supported[supported.index(value)]


def group_size(value: object) -> int:
    if type(value) is not int or (value != -1 and (value < 1 or value % GROUP_UNIT)):
        raise unsupported("group_size", value, f"-1 or a multiple of {GROUP_UNIT}")
    return value


def block(stored: Settings, key: str) -> tuple[int, int]:
    """The outputs and the inputs that share a scale."""
    match stored.get(key):
        case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0 and inputs % GROUP_UNIT == 0:
            return outputs, inputs
    raise unsupported(key, stored.get(key), f"a number of outputs and a multiple of {GROUP_UNIT} inputs")


def section(stored: Settings, key: str) -> Settings:
    if not isinstance(value := stored.get(key) or {}, Mapping):
        raise unsupported(key, value, "an object")
    return value


def targets(key: str, value: object) -> tuple[str, ...]:
    """Modules, as `Scheme.targets` names them."""
    if not isinstance(value := value or [], list) or not all(isinstance(each, str) for each in value):
        raise unsupported(key, value, "a list of names")
    for pattern in (each.removeprefix("re:") for each in value if each.startswith("re:")):
        try:
            re.compile(pattern)
        except re.error as error:
            raise unsupported(key, pattern, "a valid regular expression") from error
    return tuple(value)


def left_unquantized(stored: Settings) -> tuple[str, ...]:
    """The head, and the modules in transformers' list, which gives any part of a name and may have wildcards."""
    key = "ignored_layers" if stored.get("ignored_layers") else "modules_to_not_convert"
    parts = "|".join(re.escape(part).replace(r"\*", ".*") for part in targets(key, stored.get(key)))
    return (() if stored.get("lm_head") else ("lm_head",)) + ((rf"re:(.*\.)?({parts})(\.|$)",) if parts else ())


def log_unused(what: str) -> None:
    logger.info("The checkpoint's quantization of %s is not applied", what)


def unsupported(key: str, value: object, supported: str) -> StartupError:
    return StartupError(f"The model's quantization_config sets {key} to {value!r}, and only {supported} is supported.")
