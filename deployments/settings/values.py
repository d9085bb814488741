"""One value, as a string from a command line or typed by YAML or JSON, becomes what its flag holds."""

import difflib
import math
import re
from collections.abc import Iterable
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from deployments.settings import strict_json
from deployments.settings.flags import JSON_LISTS, SIZES, Flag
from engine.errors import StartupError

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?([kmgtKMGT])(iB|B)?")
_MOST_SLIPS = 3  # letters added or left out, in a name that is taken for a typo

# What each word of a value must match, and how that is told. A browser would never send any other origin or method.
_FORMS = {
    "allowed_origins": (
        r"\*|null|[a-z][a-z\d+.-]*://[a-z\d._:\[\]-]+",
        "* or origins like https://example.com:8443, in lower case and with no path",
    ),
    "allowed_methods": (r"\*|[A-Z]+", "* or methods like POST, in capitals"),
    "allowed_headers": (r"(?a)\*|[\w-]+", "* or names of headers"),
    "root_path": (r"(?a)(/[\w.~:@-]+)*/?", "a path like /llm"),
    "metrics_prefix": (r"[A-Za-z_][A-Za-z0-9_]*", "letters, digits and underscores, with no digit first"),
}


def convert(flag: Flag, value: Any, label: str) -> Any:
    """`label` is how the user spelled the flag."""
    if flag.is_object:
        return json_object(value, label)
    if flag.name == "max_model_len" and str(value).lower() in ("auto", "-1"):
        return None
    converted = _typed(flag, _from_shorthand(flag, value, label), label)
    if converted == "" and flag.name not in ("tool_call_parser", "reasoning_parser"):  # vLLM's way to name none
        raise StartupError(f"{label} cannot be empty.")
    if flag.minimum is not None and not flag.minimum <= converted < math.inf:
        raise StartupError(f"{label} must be at least {flag.minimum}, not {value}.")
    if flag.maximum is not None and converted > flag.maximum:
        raise StartupError(f"{label} must be at most {flag.maximum}, not {value}.")
    if flag.name in _FORMS:
        pattern, form = _FORMS[flag.name]
        for word in converted if isinstance(converted, tuple) else [converted]:
            if not re.fullmatch(pattern, word):
                raise StartupError(f"{label} must be {form}, not {word!r}.")
    return converted


def json_object(value: Any, label: str) -> dict[str, Any]:
    parsed = _json(value, label) if isinstance(value, str) else value
    if not isinstance(parsed, dict):
        raise StartupError(f"{label} must be a JSON object, not {value!r}.")
    return parsed


def unknown(kind: str, name: str, known: Iterable[str]) -> StartupError:
    return StartupError(f"Unknown {kind} {name}{hint(name, known)}.")


def hint(name: str, known: Iterable[str]) -> str:
    """The end of a sentence that offers a known name, if this one looks like its abbreviation or a typo of it."""
    word, names = name.lstrip("-").lower(), {each.lstrip("-"): each for each in known}
    for near in difflib.get_close_matches(word, names, n=1, cutoff=0.75):
        if near.startswith(word) or sum(step[0] in "+-" for step in difflib.ndiff(word, near)) <= _MOST_SLIPS:
            return f"; the nearest is {names[near]}"
    return ""


def _json(text: str, label: str) -> Any:
    try:
        return strict_json.loads(text)
    except ValueError as error:
        raise StartupError(f"{label} is not valid JSON: {error}.") from None


def _from_shorthand(flag: Flag, value: Any, label: str) -> Any:
    if not isinstance(value, str):
        return value
    if flag.name in JSON_LISTS and value.lstrip().startswith("["):
        return _json(value, label)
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
