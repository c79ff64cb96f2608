"""Train models inside a memory budget that they do not fit."""

import functools
import importlib
import sys
import types
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import hf as hf
    from . import moe
    from ._base.errors import BudgetError, Error, StorageError
    from ._checkpoint import load, save
    from ._config import from_deepspeed, from_megatron
    from ._optim.adamw import AdamW
    from ._pager.policy import Policy
    from ._session import Session

__all__ = [
    "AdamW",
    "BudgetError",
    "Error",
    "Policy",
    "Session",
    "StorageError",
    "from_deepspeed",
    "from_megatron",
    "load",
    "moe",
    "save",
]

# Each is imported at its first use. So under `ebbtide run` it is the script that imports PyTorch,
# after whatever it sets in its environment.
_HOMES = {
    **dict.fromkeys(("BudgetError", "Error", "StorageError"), "._base.errors"),
    **dict.fromkeys(("load", "save"), "._checkpoint"),
    **dict.fromkeys(("from_deepspeed", "from_megatron"), "._config"),
    "AdamW": "._optim.adamw",
    "Policy": "._pager.policy",
    "Session": "._session",
}


def _find(name: str) -> object:
    if name not in (*_HOMES, "hf", "moe", "_native"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # First, so that the native module binds to PyTorch's OpenMP runtime and shares its threads.
    importlib.import_module("torch")
    home = importlib.import_module(_HOMES.get(name, f".{name}"), __name__)
    return globals().setdefault(name, getattr(home, name) if name in _HOMES else home)


def _find_pickled(home: str, name: str) -> object:
    if name.startswith("__"):  # tools look through all modules for these
        raise AttributeError(name)
    return getattr(importlib.import_module(f".{home}", __name__), name)


if not TYPE_CHECKING:
    __getattr__ = _find

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


# A pickle names the module of each class. These are the names that older pickles hold.
for _home in ("_base.errors", "_base.ranks", "_optim.adamw", "_pager.policy", "_trace.report"):
    _module = types.ModuleType(f"{__name__}._{_home.partition('.')[2]}")
    vars(_module)["__getattr__"] = functools.partial(_find_pickled, _home)
    sys.modules[_module.__name__] = _module
