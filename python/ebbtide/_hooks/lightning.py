"""Lightning builds a whole checkpoint in memory before it writes it. A session does not."""

import functools
import os
import sys
import uuid
from pathlib import Path
from typing import Any

import torch

from .._base.imports import after_import
from .._base.patches import replace_for_good
from .._pager import paging

# The same code is published as two packages.
_MODULES = ("lightning.fabric.plugins.io.torch_io", "lightning_fabric.plugins.io.torch_io")


@functools.cache
def stream_checkpoints() -> None:
    """For good, and with no effect while no session is open."""
    for name in _MODULES:
        after_import(name, functools.partial(_replace_saving, name))


def _replace_saving(name: str) -> None:
    replace_for_good(sys.modules[name].TorchCheckpointIO, "save_checkpoint", _save)


def _save(
    stock: Any,
    plugin: object,
    checkpoint: object,
    path: str | os.PathLike[str],
    storage_options: object = None,
) -> None:
    if not paging.pager or storage_options is not None or "://" in str(path):
        stock(plugin, checkpoint, path, storage_options)
        return
    target = Path(path).expanduser()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with draft.open("xb") as file:  # given a name, PyTorch would store it in the archive
            torch.save(checkpoint, file)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
