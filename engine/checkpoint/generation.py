"""What a checkpoint says about generating: where to stop, and how to sample unless a request says otherwise."""

import logging
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine.checkpoint.files import ModelFiles
from engine.errors import StartupError
from engine.protocol import Sampling

logger = logging.getLogger("forerun")

FILE = "generation_config.json"
_OVERRIDE = "--override-generation-config"
_ABOVE_ZERO, _FINITE = math.ulp(0.0), sys.float_info.max
_RANGES: Mapping[str, tuple[type, float, float]] = {
    "temperature": (float, 0, _FINITE),
    "top_k": (int, -1, 2**31 - 1),
    "top_p": (float, _ABOVE_ZERO, 1),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, _ABOVE_ZERO, _FINITE),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "max_new_tokens": (int, 1, _FINITE),
}


def own_generation_config(files: ModelFiles) -> Mapping[str, Any]:
    if files.cache_only and not files.look_on_disk(FILE)[1]:
        logger.warning(
            "The download cache has no %s of %s, so its defaults and stops are not used.", FILE, files.source
        )
    return files.read_json(FILE) or {}


def chosen_generation_config(flag: str, own: Mapping[str, Any]) -> Mapping[str, Any]:
    """The settings that --generation-config points at. `own` is the model's file."""
    if flag == "auto":
        return own
    if flag == "vllm":
        return {}
    settings = ModelFiles(str(Path(flag).expanduser().resolve()), None, None).read_json(FILE)
    if settings is None:
        raise StartupError(f"--generation-config must be auto, vllm or a folder with a {FILE}, not {flag!r}.")
    return settings


def request_defaults(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> tuple[Sampling, int | None]:
    """The sampling and the limit of a request that names none. As in vLLM, `do_sample` plays no part."""
    if strangers := [str(key) for key in overrides if key not in _RANGES]:
        raise StartupError(f"{_OVERRIDE} cannot set {', '.join(strangers)}; it takes {', '.join(_RANGES)}.")
    values: dict[str, Any] = {"temperature": 1.0}
    for key, (kind, low, high) in _RANGES.items():
        if (value := overrides.get(key, settings.get(key))) is None:
            continue
        if type(value) not in (int, float) or not low <= value <= high or (kind is int and value % 1):
            source, advice = (_OVERRIDE, "") if key in overrides else (FILE, f"; see {_OVERRIDE}")
            raise StartupError(f"{source} sets {key} to {value!r}, which is out of range{advice}.")
        values[key] = kind(value)
    limit = values.pop("max_new_tokens", None)
    values["top_k"] = max(values.get("top_k", 0), 0)
    return Sampling(**values), limit


def eos_ids(vocab: int, *declared: Any) -> tuple[int, ...]:
    """Join `eos_token_id` values, each None, an id or a list. An id that the tokenizer lacks is never sampled."""
    ids = [token for value in declared if value is not None for token in (value if type(value) is list else [value])]
    for token in ids:
        if type(token) is not int:
            raise StartupError(f"eos_token_id must be a token id or a list of them, but it holds {token!r}.")
    return tuple(sorted({token for token in ids if 0 <= token < vocab}))
