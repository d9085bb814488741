"""Finding the compiled extension. setup.py runs this file too, so it imports only the standard library."""

import hashlib
import importlib
from pathlib import Path
from types import ModuleType

NAME = "_forerun_cpu"
SOURCES = Path(__file__).parent / "csrc"


def source_digest() -> str:
    files = sorted(path for path in SOURCES.rglob("*") if path.suffix in (".cpp", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def load_extension() -> ModuleType:
    """Raises ImportError if it is missing, or stale: such a build might read its arguments as other addresses."""
    extension = importlib.import_module(NAME)
    if source_digest() != extension.DIGEST:
        raise ImportError(f"{extension.__file__} was built from other sources than those in {SOURCES}")
    return extension


def instruction_sets() -> tuple[str, ...]:
    """Those that this processor can run, fastest first. The last, `amx_twin`, is for tests."""
    return load_extension().instruction_sets()
