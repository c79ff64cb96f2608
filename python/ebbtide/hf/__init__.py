"""Hugging Face's Trainer and models inside a memory budget. It needs transformers and accelerate.

Importing it lets their models take `experts_implementation="ebbtide"`.
"""

try:
    import accelerate  # noqa: F401
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"ebbtide.hf needs {error.name}: pip install 'ebbtide[hf]'", name=error.name
    ) from error

from . import _experts
from ._chunk_loss import chunk_loss
from ._trainer import Trainer

__all__ = ["Trainer", "chunk_loss"]

_experts.register()
