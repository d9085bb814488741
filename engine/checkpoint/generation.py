"""What a checkpoint says about generating: where to stop, and how to sample unless a request says otherwise."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine.checkpoint.files import ModelFiles
from engine.errors import StartupError
from engine.protocol import Sampling

logger = logging.getLogger("forerun")

FILE = "generation_config.json"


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


def sampling_defaults(settings: Mapping[str, Any]) -> Sampling:
    """As in vLLM, `do_sample` plays no part: a request without a temperature samples."""

    def number(key: str, neutral: float, low: float, high: float = math.inf) -> float:
        value = settings.get(key)
        if value is None:
            return neutral
        if type(value) not in (int, float) or not (low <= value <= high and math.isfinite(value)):
            raise StartupError(f"{FILE} sets {key} to {value!r}, which is out of range; see --generation-config.")
        return float(value)

    above_zero = math.ulp(0.0)
    return Sampling(
        temperature=number("temperature", 1.0, 0),
        top_k=max(int(number("top_k", 0, -1, 2**31 - 1)), 0),
        top_p=number("top_p", 1.0, above_zero, 1),
        min_p=number("min_p", 0.0, 0, 1),
        repetition_penalty=number("repetition_penalty", 1.0, above_zero),
    )


def eos_ids(vocab: int, *declared: Any) -> tuple[int, ...]:
    """Join `eos_token_id` values, each None, an id or a list. An id that the tokenizer lacks is never sampled."""
    ids = [token for value in declared if value is not None for token in (value if type(value) is list else [value])]
    for token in ids:
        if type(token) is not int:
            raise StartupError(f"eos_token_id must be a token id or a list of them, but it holds {token!r}.")
    return tuple(sorted({token for token in ids if 0 <= token < vocab}))
