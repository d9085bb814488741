"""Which bytes may follow which in UTF-8. xgrammar alone lets overlong forms, surrogates and stray bytes through."""

from typing import NamedTuple


class Pending(NamedTuple):
    """The rest of a character: how many bytes it lacks, and the range of the next one."""

    missing: int
    low: int = 0x80
    high: int = 0xBF


WHOLE = Pending(0)

_NARROW_LEADS = {
    0xE0: Pending(2, low=0xA0),
    0xED: Pending(2, high=0x9F),
    0xF0: Pending(3, low=0x90),
    0xF4: Pending(3, high=0x8F),
}
STATES = (WHOLE, Pending(1), Pending(2), Pending(3), *_NARROW_LEADS.values())


def advance(pending: Pending, data: bytes) -> Pending | None:
    """What is pending after `data`, or None if no valid text goes on like that."""
    if pending == WHOLE and data.isascii():
        return WHOLE
    for byte in data:
        if pending.missing:
            if not pending.low <= byte <= pending.high:
                return None
            pending = STATES[pending.missing - 1]
        elif 0xC2 <= byte <= 0xF4:
            pending = _NARROW_LEADS.get(byte, STATES[1 + (byte >= 0xE0) + (byte >= 0xF0)])
        elif byte >= 0x80:
            return None
    return pending
