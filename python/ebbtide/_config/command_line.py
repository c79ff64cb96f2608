"""Finds the options in a list of arguments, or in the text of one command. Nothing is run."""

import itertools
import re
import shlex
from collections.abc import Iterable

# shlex takes quadratic time for a long word.
_LONGEST_TEXT = 128 << 10

_OPTION = re.compile(r"--([a-zA-Z][\w.-]*)(?:=(.*))?", re.DOTALL)
# One that shares its word with more, or whose dashes a word processor has replaced.
_BURIED_OPTION = re.compile(r"(?:^|\W)(?:--|[\u2013\u2014])[a-z]")
_VARIABLE = re.compile(r"\$[\w{(@*]")
_SHELL_SYNTAX = re.compile(r"[();<>|&]+$|.*[$`]", re.DOTALL)
_ADVICE = "Pass the arguments themselves: call from_megatron(sys.argv[1:], ...) in the program"


def options_in(words: Iterable[str]) -> dict[str, list[str]]:
    """The words after each option. As in argparse, the last of a name counts."""
    options: dict[str, list[str]] = {}
    values: list[str] = []
    for word in filter(None, words):
        if option := _OPTION.fullmatch(word):
            values = [] if option[2] is None else [option[2]]
            options[f"--{option[1].replace('_', '-')}"] = values
        elif _VARIABLE.match(word):
            raise _needs_a_shell(word)
        elif _BURIED_OPTION.match(word):
            raise _not_an_option(word)
        else:
            values.append(word)
    return options


def words_in(command: str) -> list[str]:
    """Raises ValueError for text that only a shell could turn into arguments."""
    if len(command) > _LONGEST_TEXT:
        raise ValueError(f"the text has over 128 KiB, which is too much for a command. {_ADVICE}")
    lines = [line.strip() for line in command.removeprefix("\ufeff").splitlines()]
    lines = [line for line in lines if line and not line.startswith("#")]
    for before, line in itertools.pairwise(lines):
        if not (before.endswith("\\") or re.match(r"""["']?[-\d]""", line)):
            raise _needs_a_shell(line, "starts a second command, which ")
    words = _split("\n".join(line.removesuffix("\\") for line in lines))
    for word in words:
        if _SHELL_SYNTAX.match(word):
            raise _needs_a_shell(word)
        if _BURIED_OPTION.search(word) and not _OPTION.fullmatch(word):
            raise _not_an_option(word)
    return words


def _split(text: str) -> list[str]:
    # Unlike a shell, shlex would start a comment in the middle of a word.
    lexer = shlex.shlex(re.sub(r"(?<=[^\s\\])#", r"\\#", text), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        return list(lexer)
    except ValueError as error:
        raise ValueError(f"cannot split the text into words: {error}. {_ADVICE}") from None


def _needs_a_shell(part: str, reason: str = "") -> ValueError:
    return ValueError(f"{part[:60]!r} {reason}needs a shell. {_ADVICE}")


def _not_an_option(word: str) -> ValueError:
    return ValueError(
        f"{word[:60]!r} is not one option: each is a word of its own, and starts with two plain "
        f"hyphens. {_ADVICE}"
    )
