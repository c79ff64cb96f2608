"""The values of command-line options, whether they came as words or in a namespace."""

import contextlib
from collections.abc import Collection

from .translation import choice, count


class Options:
    """Each is taken out as it is read. What remains had no effect."""

    def __init__(self, given: dict[str, list[str]]) -> None:
        self.unread = given

    def items(self, name: str) -> list[str] | None:
        """Whether commas, blanks or both separate them."""
        if name not in self.unread:
            return None
        items = " ".join(self.unread.pop(name)).replace(",", " ").split()
        if not items:
            raise ValueError(f"{name} needs a value")
        return items

    def word(self, name: str) -> str | None:
        items = self.items(name)
        if items and len(items) > 1:
            raise ValueError(f"{name} takes one value; it has {items}")
        return items[0] if items else None

    def count(self, name: str, *, least: int) -> int | None:
        word = self.word(name)
        return None if word is None else whole_number(name, word, least=least)

    def choice(self, name: str, choices: Collection[str]) -> str | None:
        word = self.word(name)
        return None if word is None else choice(name, word, choices)

    def flag(self, name: str) -> bool:
        words = self.unread.pop(name, None)
        if words:
            raise ValueError(f"{name} takes no value; it has {words}")
        return words is not None


def whole_number(name: str, word: str, *, least: int) -> int:
    value: int | str = word
    with contextlib.suppress(ValueError):
        value = int(word)
    return count(name, value, least=least)
