"""`speculative_config` and the flags that stand for its keys fold into one setting."""

from collections.abc import Callable, Mapping
from typing import Any

from deployments.settings.flags import SHORTHAND_KEYS, SPECULATIVE_KEYS
from deployments.settings.values import convert, json_object, unknown
from engine.config import SpeculativeConfig
from engine.errors import StartupError

_LOOKUP_AS_MODEL = ("ngram", "[ngram]", ["ngram"])  # YAML reads the second as the third


def read_speculation(given: Mapping[str, Any], spell: Callable[[str], str]) -> SpeculativeConfig:
    flags = {flag.name: flag for flag in SPECULATIVE_KEYS}
    values: dict[str, Any] = {}
    labels: dict[str, str] = {}
    for key, value, label in _entries(given, spell):
        if key not in flags:
            raise unknown(f"{spell('speculative_config')} key", str(key), flags)
        if key == "model" and value in _LOOKUP_AS_MODEL:
            key, value = "method", "ngram"
        if key == "method" and isinstance(value, str) and value.endswith("_mtp"):
            value = "mtp"  # vLLM has a name for each family, and takes any of them for any head
        value = convert(flags[key], value, label)
        if values.setdefault(key, value) != value:
            raise StartupError(f"{label} says {value} but {labels[key]} says {values[key]}; give only one of them.")
        labels[key] = label
    return SpeculativeConfig(**values | _lookup_range(values, labels))


def _entries(given: Mapping[str, Any], spell: Callable[[str], str]) -> list[tuple[str, Any, str]]:
    """Each key, its value, and the label under which the user gave it."""
    label = spell("speculative_config")
    keys = json_object(given.get("speculative_config", {}), label)
    own = [(key, value, f"{label}'s {key}") for key, value in keys.items() if value is not None]
    return own + [(key, given[name], spell(name)) for name, key in SHORTHAND_KEYS.items() if name in given]


def _lookup_range(values: Mapping[str, Any], labels: Mapping[str, str]) -> dict[str, Any]:
    """A default gives way to the bound that was given."""
    default = SpeculativeConfig()
    longest = values.get("prompt_lookup_max", max(default.prompt_lookup_max, values.get("prompt_lookup_min", 0)))
    shortest = values.get("prompt_lookup_min", min(default.prompt_lookup_min, longest))
    if shortest > longest:
        raise StartupError(
            f"{labels['prompt_lookup_min']} ({shortest}) is above {labels['prompt_lookup_max']} ({longest})."
        )
    return {"prompt_lookup_min": shortest, "prompt_lookup_max": longest}
