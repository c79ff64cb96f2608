"""Train models inside a memory budget that they do not fit."""

import importlib
import sys
from typing import TYPE_CHECKING

# First, so that the native module binds to PyTorch's OpenMP runtime and shares its threads.
import torch  # noqa: F401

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

# A pickle names the module of each class. These are the names that older pickles hold.
for _module in ("_base.errors", "_base.ranks", "_optim.adamw", "_pager.policy", "_trace.report"):
    sys.modules[f"{__name__}._{_module.partition('.')[2]}"] = sys.modules[f"{__name__}.{_module}"]

if TYPE_CHECKING:
    from . import hf as hf
    from . import moe
else:

    def __getattr__(name: str) -> object:
        # On first use, because moe registers operators with PyTorch and hf needs transformers.
        if name in ("hf", "moe"):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
