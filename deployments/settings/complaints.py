"""All that is wrong with the settings, so that one failed start tells it all."""

import contextlib
from collections.abc import Iterator

from engine.errors import StartupError


class Complaints(list[str]):
    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except StartupError as error:
            self.append(str(error))

    def raise_any(self) -> None:
        if len(self) > 1:
            raise StartupError("\n  ".join([f"{len(self)} settings are refused:", *self]))
        if self:
            raise StartupError(self[0])
