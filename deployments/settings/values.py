"""One value, as a string from a command line or typed by YAML or JSON, becomes what its flag holds."""

import difflib
import math
import re
from collections.abc import Iterable
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from deployments.settings import strict_json
from deployments.settings.flags import SIZES, Flag
from engine.errors import StartupError

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?([kmgtKMGT])(iB|B)?")


def convert(flag: Flag, value: Any, label: str) -> Any:
    """`label` is how the user spelled the flag."""
    if flag.type == dict[str, Any] | None:
        return json_object(value, label)
    converted = _typed(flag, _from_shorthand(flag, value), label)
    if converted == "":
        raise StartupError(f"{label} cannot be empty.")
    if flag.minimum is not None and not flag.minimum <= converted < math.inf:
        raise StartupError(f"{label} must be at least {flag.minimum}, not {value}.")
    if flag.maximum is not None and converted > flag.maximum:
        raise StartupError(f"{label} must be at most {flag.maximum}, not {value}.")
    return converted


def json_object(value: Any, label: str) -> dict[str, Any]:
    try:
        parsed = strict_json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise StartupError(f"{label} is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise StartupError(f"{label} must be a JSON object, not {value!r}.")
    return parsed


def unknown(kind: str, name: str, known: Iterable[str]) -> StartupError:
    return StartupError(f"Unknown {kind} {name}; the nearest is {nearest(name, known)}.")


def nearest(name: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]


def _from_shorthand(flag: Flag, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if flag.type == tuple[str, ...]:
        return (value,)
    if flag.name in SIZES and (size := _SIZE.fullmatch(value)):
        number, letter, unit = size.groups()
        binary = unit == "iB" or (unit is None and letter.isupper())
        return round(float(number) * (1024 if binary else 1000) ** (1 + "kmgt".index(letter.lower())))
    return value


def _typed(flag: Flag, value: Any, label: str) -> Any:
    if isinstance(value, bool) and flag.type is not bool:
        raise StartupError(f"{label} cannot be {str(value).lower()}, as it is not a switch.")
    try:
        return TypeAdapter(flag.type, config=ConfigDict(coerce_numbers_to_str=True)).validate_python(value)
    except ValidationError as error:
        wanted = error.errors()[0]["msg"].removeprefix("Input ").partition(", unable")[0]
        raise StartupError(f"{label} {wanted}, not {value!r}.") from None
