"""The many ways to name a setting: dashes or underscores, aliases, `no-`, and dotted keys into a JSON object."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from deployments.settings import flags, strict_json
from deployments.settings.complaints import Complaints
from deployments.settings.values import convert, json_object, unknown
from deployments.settings.verdicts import ALL
from engine.errors import StartupError

Spell = Callable[[str], str]

_PLAIN = {name: (name, False) for name in ALL} | {name: (other, True) for name, other in flags.OPPOSITES.items()}
# Each name, with the flag that it sets and whether it says the opposite.
NAMES = (
    _PLAIN
    | {f"no_{key}": (name, not opposite) for key, (name, opposite) in _PLAIN.items() if ALL[name].type is bool}
    | {alias[2:].replace("-", "_"): (name, False) for name, alias in flags.ALIASES.items() if alias.startswith("--")}
)


def by_name(
    arguments: Mapping[Any, Any], spell: Spell, complaints: Complaints, weaker: Mapping[str, Any]
) -> dict[str, Any]:
    """`weaker` with the arguments on top, by their flags' names. A dotted key replaces only its own member."""
    given: dict[str, Any] = {}
    members = []
    for key, value in arguments.items():
        head, *path = str(key).split(".")
        with complaints.collecting():
            name, opposite = _look_up(head, spell)
            if value is None:
                continue
            if path:
                members.append((name, path, value))
            elif name in given:
                raise StartupError(f"{spell(name)} is given twice.")
            else:
                given[name] = not convert(ALL[name], value, spell(head)) if opposite else value
    merged = {**weaker, **given}
    for name, path, value in members:
        with complaints.collecting():
            if ALL[name] in flags.WORKING and not ALL[name].is_object:
                raise StartupError(f"{spell(name)} is no JSON object, so it takes no dotted keys.")
            label = ".".join([spell(name), *path])
            if path[-1].endswith("+"):
                path[-1], value = path[-1][:-1], value.split(",") if isinstance(value, str) else value
            elif name != "speculative_config":  # whose keys have types of their own
                value = _as_json(value)
            given[name] = _with_member(json_object(given.get(name, {}), spell(name)), path, value, label)
            merged[name] = _with_member(json_object(merged.get(name, {}), spell(name)), path, value, None)
    return merged


def _look_up(key: str, spell: Spell) -> tuple[str, bool]:
    if key.startswith("-"):
        raise StartupError(f"Unknown flag {key}.")
    if (name := key.replace("-", "_")) not in NAMES:
        raise unknown("setting", spell(name), map(spell, NAMES))
    return NAMES[name]


def _as_json(value: Any) -> Any:
    """Text that is no JSON stays text. `False` would then count as true."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return strict_json.loads(value.lower() if value in ("True", "False") else value)
    return value


def _with_member(whole: Any, path: Sequence[str], value: Any, label: str | None) -> Any:
    """With a `label`, to replace something is an error."""
    if label and whole != {} and not (path and isinstance(whole, dict)):
        raise StartupError(f"{label} is given twice.")
    if not path:
        return value
    members = whole if isinstance(whole, dict) else {}
    return members | {path[0]: _with_member(members.get(path[0], {}), path[1:], value, label)}
