"""The command line of `forerun serve`. Values stay strings here, as they are when they come from `serve run`."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from deployments.settings import flags, verdicts
from deployments.settings.flags import Flag, spell
from engine.errors import StartupError

_LONG = {alias: spell(name) for name, alias in flags.ALIASES.items()}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message[0].upper()}{message[1:]}.")


def parse(words: Sequence[str]) -> dict[str, Any]:
    """The flags that were given, by name. Dotted and unknown ones come back too, for the reader to fold or refuse."""
    plain, others = _sort_out(words)
    parsed, rest = _parser().parse_known_args(plain)
    given = vars(parsed)
    model = given.pop("MODEL")
    others |= {word[2:].partition("=")[0]: "" for word in rest if word.startswith("--")}
    if any("." not in name for name in others):  # its values, which may be secrets, lie among the other words
        return given | others
    if rest:
        raise StartupError(f"Unexpected argument {rest[0]!r}.")
    if model is not None and given.setdefault("model", model) != model:
        raise StartupError(f"Two models are given, {model} and --model {given['model']}.")
    return given | others


def _sort_out(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The words for argparse, and what it cannot take: dotted keys, and unknown flags with one dash."""
    plain, others, remaining = [], dict[str, str](), iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        head, dot, member = name.partition(".")
        head = _LONG.get(head, head)
        if not head.startswith("--"):
            if re.fullmatch("-[A-Za-z][A-Za-z_-]*", head) and head != "-h":  # argparse would see an abbreviation
                others[head] = ""
            else:
                plain.append(word)
        elif dot:
            if not equals and (value := next(remaining, "--")).startswith("--"):
                raise StartupError(f"Argument {name}: expected one argument.")
            key = f"{head[2:].replace('-', '_')}.{member}"
            others[key] = f"{others[key]},{value}" if key.endswith("+") and key in others else value
        else:
            plain.append(head.replace("_", "-") + equals + value)
    return plain, others


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="forerun serve",
        usage="forerun serve MODEL [flags]",
        description="Serve a model behind OpenAI's API.",
        epilog="docs/flags.md has the verdict on every other flag of vLLM.",
        allow_abbrev=False,
    )
    parser.add_argument("MODEL", nargs="?", help="A hub name or a folder.")
    listed = {*flags.WORKING, *verdicts.COMMON}
    for title, group in (*flags.GROUPS, ("Accepted, and change nothing", verdicts.UNUSED)):
        section = parser.add_argument_group(title)
        for flag in group:
            names = filter(None, [spell(flag.name), flags.ALIASES.get(flag.name)])
            options = _options(flag)
            if flag not in listed:
                options["help"] = argparse.SUPPRESS
            section.add_argument(*names, default=argparse.SUPPRESS, **options)
    return parser


def _options(flag: Flag) -> dict[str, Any]:
    text = f"{flag.help} Default: {flag.shown_default}." if flag.shown_default else flag.help
    if flag.type is bool:
        return {"help": text, "action": argparse.BooleanOptionalAction}
    choices = flag.choices or (flag.type is str and flag.accepted)
    several = flag.type == tuple[str, ...] and flag.name not in flags.JSON_LISTS
    return {
        "help": text.replace("%", "%%"),
        "metavar": "{" + ",".join(choices) + "}" if choices else "VALUE",
        "nargs": "*" if flag.is_refused else "+" if several else None,
    }
