"""Progress of slow start-up work: a bar on a terminal, and a few log lines anywhere else."""

import io
import logging
import sys
from typing import Any

from tqdm import tqdm  # type: ignore[import-untyped]

logger = logging.getLogger("forerun.model")

LOG_SECONDS = 10.0


class _LogLines(io.TextIOBase):
    def write(self, text: str) -> int:
        if text.strip():
            logger.info("%s", text.strip())
        return len(text)


class Progress(tqdm):
    """Takes tqdm's arguments, so that the hub's client can report through it too."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["leave"] = False
        if not sys.stderr.isatty():
            options |= {
                "file": _LogLines(),
                "bar_format": "{desc}: {n_fmt} of {total_fmt}",
                "position": 0,  # any other is reached by cursor movements
                "delay": LOG_SECONDS,
                "mininterval": LOG_SECONDS,
            }
        super().__init__(*args, **options)
