"""The command line of `forerun serve`. Values stay strings here, as they are when they come from `serve run`."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from deployments.settings import flags
from deployments.settings.flags import Flag, spell
from engine.errors import StartupError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message[0].upper()}{message[1:]}.")


def parse(words: Sequence[str]) -> dict[str, Any]:
    """The flags that were given, by name. An unknown one comes back alone, for the reader to refuse."""
    parsed, rest = _parser().parse_known_args([_normalized(word) for word in words])
    given = vars(parsed)
    if strangers := [word for word in rest if word.startswith("--")]:
        return {strangers[0].removeprefix("--").partition("=")[0]: ""}
    if rest:
        raise StartupError(f"Unexpected argument {rest[0]!r}.")
    model = given.pop("MODEL")
    if model is not None and given.setdefault("model", model) != model:
        raise StartupError(f"Two models are given, {model} and --model {given['model']}.")
    return given


def _normalized(word: str) -> str:
    name, equals, value = word.partition("=")
    if re.fullmatch("-[A-Za-z][A-Za-z_-]*", name) and name not in ("-h", *flags.SHORT.values()):
        raise StartupError(f"Unknown flag {name}.")  # argparse would take it for an abbreviation
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="forerun serve",
        usage="forerun serve MODEL [flags]",
        description="Serve a model behind OpenAI's API.",
        allow_abbrev=False,
    )
    parser.add_argument("MODEL", nargs="?", help="A hub name or a folder.")
    for title, group in flags.GROUPS:
        section = parser.add_argument_group(title)
        for flag in group:
            short = [flags.SHORT[flag.name]] if flag.name in flags.SHORT else []
            section.add_argument(spell(flag.name), *short, default=argparse.SUPPRESS, **_options(flag))
    return parser


def _options(flag: Flag) -> dict[str, Any]:
    text = f"{flag.help} Default: {flag.shown_default}." if flag.shown_default else flag.help
    if flag.type is bool:
        return {"help": text, "action": argparse.BooleanOptionalAction}
    return {
        "help": text.replace("%", "%%"),
        "metavar": "{" + ",".join(flag.choices) + "}" if flag.choices else "VALUE",
        "nargs": "+" if flag.type == tuple[str, ...] else None,
    }
