"""Shows what a private Ray's processes print. Ray's log monitor would be a process of 45 MiB for the same job."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from deployments.ray_internals import LOG_MARKERS, OUTPUT_FILES

_PAUSE_SECONDS = 0.2


class LogRelay:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: dict[Path, int] = {}

    def show_new_lines(self) -> None:
        """Whole lines only, so that those of two processes never mix."""
        for path in sorted(path for pattern in OUTPUT_FILES for path in self._folder.glob(pattern)):
            with contextlib.suppress(OSError):  # the file is being rotated, or the terminal has gone
                terminal = sys.stdout if path.suffix == ".out" else sys.stderr
                terminal.writelines(line for line in self._new_lines(path) if not line.startswith(LOG_MARKERS))
                terminal.flush()

    def _new_lines(self, path: Path) -> list[str]:
        offset, size = self._offsets.get(path, 0), path.stat().st_size
        if size == offset:
            return []
        with path.open("rb") as file:
            start = file.seek(offset if offset < size else 0)  # a shorter file has been rotated
            lines, newline, _ = file.read().rpartition(b"\n")
        self._offsets[path] = start + len(lines + newline)
        return (lines + newline).decode(errors="replace").splitlines(keepends=True)


@contextlib.contextmanager
def relaying_logs(folder: Path) -> Iterator[None]:
    """Whatever was printed before the block ends is shown."""
    relay, done = LogRelay(folder), threading.Event()

    def follow() -> None:
        while not done.wait(_PAUSE_SECONDS):
            relay.show_new_lines()
        relay.show_new_lines()

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
