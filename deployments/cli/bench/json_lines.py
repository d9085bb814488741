"""A user's JSON Lines file, plain or gzipped."""

import gzip
import json
import zlib
from pathlib import Path
from typing import Any

from deployments.cli.bench.errors import BenchError
from deployments.settings import strict_json
from engine.errors import StartupError
from engine.saved import read_head, read_text

Lines = dict[str, Any]  # each line's value, by the words that name its place


def read_lines(path: Path) -> Lines:
    """Those that are not blank, of which there is at least one."""
    try:
        text = _unpack(path) if path.suffix.lower() == ".gz" else read_text(path)
    except StartupError as error:
        raise BenchError(str(error)) from error
    lines = text.split("\n")  # not `splitlines`, since JSON strings may hold U+2028 and the like
    filled = {f"{path}, line {number}": line for number, line in enumerate(lines, 1) if line.strip()}
    if not filled:
        raise BenchError(f"{path} holds no requests.")
    return {place: _parse(line, place) for place, line in filled.items()}


def _unpack(path: Path) -> str:
    read_head(path)  # names a file that is missing, or is a Git LFS pointer
    try:
        with gzip.open(path, "rt", encoding="utf-8-sig") as file:
            return file.read()
    except (OSError, EOFError, zlib.error) as error:
        raise BenchError(f"{path} is named as gzip, but cannot be unpacked: {error}.") from error
    except UnicodeDecodeError as error:
        raise BenchError(f"{path} does not unpack to UTF-8 text.") from error


def _parse(line: str, place: str) -> Any:
    try:
        return strict_json.loads(line)
    except json.JSONDecodeError as error:
        raise BenchError(
            f"{place}: not JSON at column {error.colno} ({error.msg}); each line holds one object."
        ) from error
    except ValueError as error:
        raise BenchError(f"{place}: {error}.") from error
