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


def hide_arguments() -> None:
    """A setup hook for the process in which Serve builds a config file's application, after it logs the `args`."""
    logging.getLogger("ray.serve").addFilter(_without_arguments)


def arguments_are_hidden() -> bool:
    return _without_arguments in logging.getLogger("ray.serve").filters


def _without_arguments(record: logging.LogRecord) -> bool:
    return " with arguments {" not in str(record.msg)
