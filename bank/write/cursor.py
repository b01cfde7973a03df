"""Reading consecutive ranges of a source without opening it again for each."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Generic

from loopclip.runtime.parallel import Item


class Cursor(Generic[Item]):
    """Reads ranges of the items that `iterate_from(start)` yields. Consecutive ranges share one iterator."""

    def __init__(self, iterate_from: Callable[[int], Iterator[Item]]) -> None:
        self._iterate_from = iterate_from
        self._iterator: Iterator[Item] | None = None
        self._position = 0

    def read_range(self, start: int, size: int) -> Iterator[Item]:
        if self._iterator is None or start != self._position:
            self._iterator = self._iterate_from(start)
        self._position = start + size
        return islice(self._iterator, size)
