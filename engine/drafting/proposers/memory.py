"""Earlier answers, for lookup to copy from. Bounded, and split by `cache_salt`."""

from collections import OrderedDict
from hashlib import sha256

from engine.drafting.proposers.copier import BREAK
from engine.drafting.proposers.index import NgramIndex

_PAGE_OVERHEAD = 16  # in tokens, so that many tiny salts are bounded too


class AnswerMemory:
    """Each salt has at most two pages, since an index cannot forget a part. Idle salts are dropped first."""

    def __init__(self, shortest: int, longest: int, capacity: int = 1 << 18) -> None:
        self._lengths = shortest, longest
        self._capacity = capacity
        self._page_tokens = capacity // 4
        self._pages: OrderedDict[bytes, list[NgramIndex]] = OrderedDict()
        self.size = 0

    @staticmethod
    def key(salt: str) -> bytes:
        return sha256(salt.encode(errors="surrogatepass")).digest()

    def pages(self, key: bytes) -> list[NgramIndex]:
        return self._pages.get(key, [])

    def remember(self, key: bytes, tokens: list[int]) -> None:
        pages = self._pages.setdefault(key, [])
        self._pages.move_to_end(key)
        self.size -= _size(pages)
        if not pages or len(pages[0].tokens) >= self._page_tokens:
            pages[:] = [NgramIndex([], *self._lengths), *pages[:1]]
        pages[0].tokens.extend([*tokens[: self._page_tokens // 2], BREAK])
        pages[0].update()
        self.size += _size(pages)
        while self.size > self._capacity:
            self.size -= _size(self._pages.popitem(last=False)[1])


def _size(pages: list[NgramIndex]) -> int:
    return sum(len(page.tokens) + _PAGE_OVERHEAD for page in pages)
