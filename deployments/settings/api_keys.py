"""API keys. Only their digests are kept, and no message repeats one."""

import hashlib
import hmac
import os
import re
from collections.abc import Sequence

from engine.errors import StartupError

_VARIABLES = ("FORERUN_API_KEY", "VLLM_API_KEY")


def read_api_keys(given: object, label: str) -> tuple[str, ...]:
    """The digests of the key or keys that were given as `label`, or else of the one in the environment."""
    if given is None:
        label = next((name for name in _VARIABLES if name in os.environ), "")
        if not label or (label, os.environ[label]) == ("VLLM_API_KEY", ""):  # as vLLM reads it
            return ()
        given = os.environ[label]
    digests = []
    for key in given if isinstance(given, list | tuple) and given else [given]:
        # A secret's file often ends in a line break. A number is refused, since YAML may have read 0123 as 83.
        if not isinstance(key, str) or not re.fullmatch(r"[!-~]+", key.strip()):
            raise StartupError(f"{label} must be text of visible ASCII characters, and not empty; in YAML, quote it.")
        digests.append(_digest(key.strip().encode()))
    return tuple(digests)


def is_allowed(authorization: bytes, digests: Sequence[str]) -> bool:
    """Whether the header holds one of the keys. The time taken tells nothing about them."""
    scheme, _, token = authorization.partition(b" ")
    shown = _digest(token.strip())
    return sum(hmac.compare_digest(shown, digest) for digest in digests) > 0 and scheme.lower() == b"bearer"


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()
