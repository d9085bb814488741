"""Files as people save them, and as git leaves them without LFS."""

import json
from pathlib import Path
from typing import Any

from engine.errors import StartupError

_LFS_POINTER = b"version https://git-lfs"


def read_head(path: Path) -> bytes:
    """The first few bytes of a file that is readable, and is no Git LFS pointer. Raises `StartupError`."""
    return _read(path, 64)


def read_text(path: Path) -> str:
    """UTF-8, or what a byte-order mark says, with plain line feeds. Raises `StartupError`."""
    data = _read(path)
    try:
        return _line_feeds(data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = _line_feeds(error.object[: error.start].decode(error.encoding, "replace")).count("\n") + 1
        raise StartupError(f"{path}, line {line}: not {error.encoding.upper()} text; save it as UTF-8.") from None


def read_json_object(path: Path) -> dict[str, Any]:
    """Raises `StartupError`."""
    text = read_text(path)
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        fate = "not JSON" if text.rstrip().endswith("}") else "truncated, or not JSON"
        raise StartupError(f"{path}, line {error.lineno}: {fate} ({error.msg.removesuffix(' at')}).") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} cannot be read as JSON ({error}).") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content


def _read(path: Path, size: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(size)
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from None
    if data.startswith(_LFS_POINTER):
        raise StartupError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder.")
    return data


def _line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
