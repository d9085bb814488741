"""Where forerun's own log lines go."""

import logging
import sys


def log_to_terminal(name: str = "forerun") -> None:
    """Write to the process's true standard error, which Ray forwards from an actor to the driver's terminal."""
    logger = logging.getLogger(name)
    if logger.handlers:
        return
    handler = logging.StreamHandler(sys.__stderr__)  # Serve may have diverted `sys.stderr` to a file
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
