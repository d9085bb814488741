"""Rotary embedding: a checkpoint's frequencies, and the scalings that lengthen its context."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from engine.checkpoint.layers import Rope
from engine.errors import StartupError

Parameters = Mapping[str, Any]

DEFAULT_THETA = 10_000.0
FULL, SLIDING = "full_attention", "sliding_attention"
SCALING_KEYS = ("rope_scaling", "rope_parameters")
_ORIGINAL = "original_max_position_embeddings"
_PARTIAL = "partial_rotary_factor"
_LOCAL_THETA = "rope_local_base_freq"
ROPE_KEYS = (*SCALING_KEYS, "rope_theta", _ORIGINAL, _PARTIAL, _LOCAL_THETA)
# The sections share a head among an image's axes. A text's positions are the same on all of them.
_COMMON_KEYS = ("type", "rope_type", "rope_theta", _ORIGINAL, _PARTIAL, "mrope_section", "mrope_interleaved")


def rope_parameters(*sources: Parameters, layer_type: str = FULL) -> dict[str, Any]:
    """Join config.json's old spelling (`rope_theta`, `rope_scaling`) and its new one (`rope_parameters`).

    A later source in either spelling wins over an earlier one in either, and a new scaling keeps the old theta. The
    last source is the user's. `layer_type` is for families whose sliding layers have a rotation of their own.
    """
    scaling: Parameters = {}
    kept = {"rope_theta": DEFAULT_THETA}
    for source in (_of_layer_type(source, layer_type) for source in sources):
        given = _given(source)
        if any(key in source for key in SCALING_KEYS):
            scaling = given
        # As in transformers, the inner theta and share win, and the outer original context.
        inner_wins = ((key, place) for key in ("rope_theta", _PARTIAL) for place in (source, given))
        for key, place in *inner_wins, (_ORIGINAL, source):
            if place.get(key) is not None:
                kept[key] = place[key]
    kind = _kind(scaling)
    # Checkpoints carry leftovers of their training, but a key that the user typed must count.
    if unread := sorted(set(given) - {*_COMMON_KEYS, *SCALINGS[kind].keys}):
        raise StartupError(f"RoPE scaling of type {kind!r} has no key {unread[0]!r}.")
    return {**scaling, **kept, "rope_type": kind}


def read_rope(parameters: Parameters, head_dim: int, positions: int, max_model_len: int | None) -> Rope:
    """`positions` is config.json's max_position_embeddings."""
    rope = _Unscaled({_ORIGINAL: positions, **parameters}, head_dim, positions, max_model_len or positions)
    share = rope.number(_PARTIAL, 1)
    if share > 1 or (turned := int(head_dim * share)) % 2 or not turned:
        raise StartupError(f"{_PARTIAL} {share} must leave an even number of a head's {head_dim} columns.")
    kind = parameters["rope_type"]
    return SCALINGS[kind].apply(rope if kind == "proportional" else replace(rope, head_dim=turned))


def _given(source: Parameters) -> Parameters:
    given = source.get("rope_scaling") or source.get("rope_parameters") or {}
    if not isinstance(given, Mapping):
        raise StartupError(f"The RoPE scaling must be a JSON object, not {given!r}.")
    return given


def _of_layer_type(source: Parameters, layer_type: str) -> Parameters:
    """What is not given by layer type is for the full layers."""
    outer = source if layer_type == FULL else {"rope_theta": source.get(_LOCAL_THETA)}
    if (given := _given(source)).keys().isdisjoint((FULL, SLIDING)):
        return outer
    unscaled = {key: value for key, value in outer.items() if key not in SCALING_KEYS}
    return unscaled | ({"rope_parameters": given[layer_type]} if layer_type in given else {})


def _kind(scaling: Parameters) -> str:
    kind = str(scaling.get("rope_type", scaling.get("type", "default")))
    if kind == "su" or (kind == "yarn" and "long_factor" in scaling):  # what Phi-3 first called it
        return "longrope"
    if kind not in SCALINGS:
        raise StartupError(f"RoPE scaling of type {kind!r} is not supported, only {', '.join(SCALINGS)}.")
    return kind


@dataclass(frozen=True)
class _Unscaled:
    parameters: Parameters
    head_dim: int
    positions: int
    max_model_len: int

    @property
    def frequencies(self) -> tuple[float, ...]:
        theta = self.number("rope_theta", above=1)
        return tuple(theta ** (-2 * pair / self.head_dim) for pair in range(self.head_dim // 2))

    def number(self, key: str, default: float | None = None, above: int = 0) -> float:
        value = self.parameters.get(key)
        return self._checked(key, default if value is None else value, above)

    def for_each_pair(self, key: str) -> list[float]:
        values = self.parameters.get(key)
        if not isinstance(values, list) or len(values) != self.head_dim // 2:
            raise StartupError(f"The RoPE scaling needs {key} to be a list of {self.head_dim // 2} numbers.")
        return [self._checked(key, value, 0) for value in values]

    def _checked(self, key: str, value: object, above: int) -> float:
        if not isinstance(value, int | float) or not above < value < math.inf:
            kind = self.parameters["rope_type"]
            raise StartupError(f"RoPE of type {kind!r} needs {key} to be a number above {above}, not {value!r}.")
        return value


def _linear(rope: _Unscaled) -> Rope:
    factor = rope.number("factor")
    return Rope(tuple(frequency / factor for frequency in rope.frequencies), int(rope.positions * max(factor, 1)))


def _proportional(rope: _Unscaled) -> Rope:
    """The pairs are those of the whole head, and all but the fastest stand still."""
    turning, factor = int(rope.number(_PARTIAL, 1) * rope.head_dim) // 2, rope.number("factor", 1)
    return Rope(tuple(each / factor * (pair < turning) for pair, each in enumerate(rope.frequencies)), rope.positions)


def _llama3(rope: _Unscaled) -> Rope:
    """Pairs that turn often within the trained context stay, slow ones are stretched, and those between blend."""
    factor, original = rope.number("factor"), rope.number(_ORIGINAL)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")

    def scaled(frequency: float) -> float:
        turns, stretched = original * frequency / math.tau, frequency / factor
        if turns >= high:
            return frequency
        if turns <= low:
            return stretched
        return stretched + (frequency - stretched) * (turns - low) / (high - low)

    return Rope(tuple(map(scaled, rope.frequencies)), rope.positions)


def _yarn(rope: _Unscaled) -> Rope:
    """The same blend, linear in the pair's index rather than in its turns, and with sharper attention."""
    frequencies, factor, original = rope.frequencies, rope.number("factor"), rope.number(_ORIGINAL)

    def pair_with(turns: float) -> float:
        return len(frequencies) * math.log(original / (turns * math.tau), rope.number("rope_theta"))

    first, last = pair_with(rope.number("beta_fast", 32)), pair_with(rope.number("beta_slow", 1))
    if rope.parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.head_dim - 1)
    shares = np.clip((np.arange(len(frequencies)) - first) / (last - first or 1e-3), 0, 1)
    scaled = np.multiply(frequencies, 1 - shares + shares / factor)
    return Rope(tuple(scaled.tolist()), max(rope.positions, int(original * factor)), _yarn_scale(rope, factor))


def _yarn_scale(rope: _Unscaled, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    scale = 1 + growth
    if rope.parameters.get("mscale") and rope.parameters.get("mscale_all_dim"):
        scale = (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return rope.number("attention_factor", scale)


def _longrope(rope: _Unscaled) -> Rope:
    """One set of factors serves every request: a choice by its length would change the keys already cached."""
    original = rope.number(_ORIGINAL, above=1)
    short, long = rope.for_each_pair("short_factor"), rope.for_each_pair("long_factor")
    scaled = np.divide(rope.frequencies, long if rope.max_model_len > original else short)
    growth = math.log(max(rope.number("factor", rope.positions / original), 1), original)
    return Rope(tuple(scaled.tolist()), rope.positions, rope.number("attention_factor", math.sqrt(1 + growth)))


class _Scaling(NamedTuple):
    apply: Callable[[_Unscaled], Rope]
    keys: tuple[str, ...] = ()


SCALINGS: Mapping[str, _Scaling] = MappingProxyType(
    {
        "default": _Scaling(lambda rope: Rope(rope.frequencies, rope.positions)),
        "linear": _Scaling(_linear, ("factor",)),
        "proportional": _Scaling(_proportional, ("factor",)),
        "llama3": _Scaling(_llama3, ("factor", "low_freq_factor", "high_freq_factor")),
        "yarn": _Scaling(
            _yarn, ("factor", "attention_factor", "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim")
        ),
        "longrope": _Scaling(_longrope, ("factor", "attention_factor", "short_factor", "long_factor")),
    }
)
