"""What each process does with its memory once it has started."""

import ctypes
import gc
import sys


def settle_heap() -> None:
    """Gives back what starting left over, and keeps later collections from walking the libraries in mid-step."""
    gc.collect()
    gc.freeze()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
