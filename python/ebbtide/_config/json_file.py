"""Reads a file of settings with hjson, as DeepSpeed does."""

import re
from pathlib import Path
from typing import Any

_LARGEST_BYTES = 1 << 20

# hjson takes whatever it does not know for text without quotes: a key up to its colon, and a value
# up to the end of its line. Either would hide settings.
_MISREAD_KEY = re.compile(r"""["'\u2018-\u201f\x00-\x1f\ufeff\u200b]""")
_MISREAD_VALUE = re.compile(r"""[^,]*,\s*["']\w+["']\s*:""")


def read(path: Path) -> Any:
    """Raises ValueError with the file's name and the cause."""
    import hjson  # here, so that the rest of the package runs where nothing can be installed

    with path.open("rb") as file:
        data = file.read(_LARGEST_BYTES + 1)
    if len(data) > _LARGEST_BYTES:
        raise ValueError(f"'{path}' has over 1 MiB, which is too much for a file of settings")
    try:
        if not (text := data.decode("utf-8-sig")).strip():
            raise ValueError("it is empty")
        return hjson.loads(text, object_pairs_hook=_checked)
    except IndexError:
        cause = "it ends inside a comment or a string"
    except (OverflowError, RecursionError, ValueError) as error:
        cause = str(error)
    raise ValueError(f"cannot read '{path}' as JSON in UTF-8: {cause}")


def _checked(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    section: dict[str, Any] = {}
    for key, value in pairs:
        if _MISREAD_KEY.search(key):
            raise ValueError(f"the key {key[:60]!r} needs straight quotes, and only blanks around")
        if isinstance(value, str) and _MISREAD_VALUE.match(value):
            raise ValueError(f'the value of "{key}" is not JSON: {value[:60]}')
        if section.setdefault(key, value) != value:
            raise ValueError(f'"{key}" is given twice, with different values')
    return section
