"""Finding the first of many globs that matches a name."""

import fnmatch
import functools
import re
from collections.abc import Callable, Sequence

_WILDCARD = re.compile(r"[*?\[]|\Z")


class Globs:
    """Patterns are filed under the plain text that they start with, and `fnmatch` does the rest.

    One regular expression for all would try each pattern on each name, and be slow to compile.
    """

    __slots__ = ("_count", "_lengths", "_rests")

    def __init__(self, patterns: Sequence[str]) -> None:
        rests: dict[str, list[tuple[int, str]]] = {}
        for position, pattern in enumerate(patterns):
            start = _WILDCARD.split(pattern, 1)[0]
            rests.setdefault(start, []).append((position, pattern[len(start) :]))
        self._rests = {start: _matcher(tuple(each)) for start, each in rests.items()}
        self._lengths = sorted(set(map(len, rests)))
        self._count = len(patterns)

    def first_match(self, name: str) -> int:
        """The position of the first pattern that matches, or the position after the last."""
        first, size, rests = self._count, len(name), self._rests
        for length in self._lengths:
            if length > size:
                break
            if matcher := rests.get(name[:length]):
                position = matcher(name[length:])
                if position is not None and position < first:
                    first = position
        return first


@functools.lru_cache(1024)  # What follows the plain text is mostly `*` or nothing.
def _matcher(patterns: tuple[tuple[int, str], ...]) -> Callable[[str], int | None]:
    # The empty group after each pattern tells which one matched.
    match = re.compile("|".join(f"{fnmatch.translate(rest)}()" for _, rest in patterns)).match

    def position(text: str) -> int | None:
        found = match(text)
        return patterns[found.lastindex - 1][0] if found and found.lastindex else None

    return position
