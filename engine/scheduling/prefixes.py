"""The names of prefixes, on which a replica's cache and a router's index of it agree."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

_SPACING_BITS = 5


def extend_keys(keys: list[bytes], tokens: "array[int]", end: int, block_size: int, salt: str) -> None:
    """Name each full block of `tokens[:end]` by a hash of its parent's name and its own tokens."""
    for start in range(len(keys) * block_size, end - block_size + 1, block_size):
        parent = keys[-1] if keys else _root_key(salt)
        keys.append(blake2b(parent + tokens[start : start + block_size].tobytes(), digest_size=32).digest())


def prefix_hash(key: bytes, blocks: int) -> int | None:
    """The short name by which routers know a prefix of this many blocks, if they are told of it at all.

    These thin out with depth: a prompt has few, and yet any prefix ends within a sixteenth of its length of one.
    """
    spacing = 1 << max(0, blocks.bit_length() - _SPACING_BITS)
    return None if blocks % spacing else int.from_bytes(key[:7])


def prefix_hashes(tokens: Sequence[int], block_size: int, salt: str) -> dict[int, float]:
    """Those that a request could find in a cache, shortest first, each with the share of the tokens that it covers."""
    keys: list[bytes] = []
    extend_keys(keys, array("i", tokens), len(tokens) - 1, block_size, salt)
    return {
        name: blocks * block_size / len(tokens)
        for blocks, key in enumerate(keys, start=1)
        if (name := prefix_hash(key, blocks)) is not None
    }


def _root_key(salt: str) -> bytes:
    # Hashed in a domain of its own, so that no salt can pose as another salt's prefix.
    return blake2b(salt.encode(errors="surrogatepass"), digest_size=32, person=b"salt").digest()
