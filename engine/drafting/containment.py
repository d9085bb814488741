"""A proposer's error costs drafts and nothing else."""

import contextlib
import logging
from collections.abc import Iterator

logger = logging.getLogger("forerun")


@contextlib.contextmanager
def contained(failure: str, *details: object) -> Iterator[None]:
    """Log what the block raises as `failure % details`, and go on after it."""
    try:
        yield
    except Exception:
        logger.exception(failure, *details)
