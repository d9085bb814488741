"""The `forerun` command. Each subcommand imports what it needs only when it runs, so that `--help` is instant."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from engine.errors import StartupError


def main(words: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if words is None else words
    parser = argparse.ArgumentParser(
        prog="forerun",
        description="An OpenAI-compatible LLM server whose speculative decoding can be left on.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"forerun {version('forerun')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("serve", help="Serve a model.", add_help=False).set_defaults(run=_serve)
    commands.add_parser("bench", help="Time any OpenAI-compatible server.", add_help=False).set_defaults(run=_bench)
    return int(parser.parse_args(words[:1]).run(words[1:]))


def _serve(words: Sequence[str]) -> int:
    from deployments.settings.command_line import parse

    try:
        given = parse(words)

        from deployments.cli.launch import launch
        from deployments.logs import log_to_terminal
        from deployments.settings.reading import read_flags

        log_to_terminal()
        launch(*read_flags(given))
    except StartupError as error:
        print(f"forerun: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        pass
    return 0


def _bench(words: Sequence[str]) -> int:
    from deployments.cli.bench import command

    parser = argparse.ArgumentParser(prog="forerun bench", allow_abbrev=False)
    command.add_arguments(parser)
    return command.run(parser.parse_args(words))
