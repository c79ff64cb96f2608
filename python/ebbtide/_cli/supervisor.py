"""The session of `ebbtide run`, from the script's import of PyTorch to its exit."""

import argparse
import atexit
import importlib
import os
import sys
import threading
import time
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from .._base import torch_private
from .._base.imports import after_import
from .._base.patches import replaced
from .._base.sizes import format_size, parse_size
from .._device import vendors
from .._session import Session

_SHARE_OF_FREE = 0.9
_PROGRESS_DELAY_SECONDS = 3.0
_PROGRESS_PAUSE_SECONDS = 0.5


class Supervisor:
    """The session starts on the CPU, and takes on the first GPU to which a weight goes."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._process = options, os.getpid()
        if options.device_memory is not None:
            parse_size(options.device_memory, name="--device-memory")
        session = self._session = Session(options.memory, path=options.path, margin=options.margin)
        session._is_for_script = True
        if options.memory is None:
            size = format_size(session.report().budget_bytes)
            _say(f"using {size} of RAM, 80% of what is available (--memory sets another budget)")
        self._until_device = ExitStack()
        for owner, name, replacement in (
            (*torch_private.MODULE_CONVERSION, self._convert),
            (nn.Module, "register_parameter", self._register),
            (nn.Module, "__setstate__", self._unpickle),
        ):
            self._until_device.enter_context(replaced(owner, name, replacement))
        self._for_good = ExitStack()
        self._for_good.enter_context(replaced(torch.optim.Optimizer, "__init__", self._expect_step))
        self._has_chunked = False
        if options.chunk_loss:
            after_import("transformers.modeling_utils", self._chunk_new_models)
        atexit.register(self._finish)
        if sys.stderr.isatty():
            threading.Thread(
                target=self._show_progress, name="ebbtide-progress", daemon=True
            ).start()

    def _expect_step(self, stock: Any, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        self._session._tracker.steps.has_optimizer = True

    def _chunk_new_models(self) -> None:
        owner = sys.modules["transformers.modeling_utils"].PreTrainedModel
        self._for_good.enter_context(replaced(owner, "post_init", self._chunk_loss))

    def _chunk_loss(self, stock: Any, model: Any) -> None:
        stock(model)
        if model.can_generate() and model.get_output_embeddings() is not None:
            importlib.import_module("..hf", __package__).chunk_loss(model)
            self._has_chunked = True

    # The ways of a weight to a GPU

    def _convert(self, stock: Any, module: nn.Module, fn: Any, *args: Any, **kwargs: Any) -> Any:
        if next(module.parameters(), None) is not None and self._takes_on(_target_of(fn)):
            return getattr(module, torch_private.MODULE_CONVERSION[1])(fn, *args, **kwargs)
        return stock(module, fn, *args, **kwargs)

    def _register(self, stock: Any, module: nn.Module, name: str, param: object) -> None:
        self._takes_on(param)
        stock(module, name, param)

    def _unpickle(self, stock: Any, module: nn.Module, state: Any) -> None:
        stock(module, state)
        for parameter in module.parameters(recurse=False):
            self._takes_on(parameter)

    def _takes_on(self, tensor: object) -> bool:
        session, vendor = self._session, vendors.current()
        if not (
            isinstance(tensor, torch.Tensor) and vendor.has(tensor) and session._may_add_device()
        ):
            return False
        self._until_device.close()
        with vendor.module.device(tensor.device):
            budget = self._options.device_memory
            if budget is None:
                free_bytes = vendor.module.mem_get_info()[0] + vendor.module.memory_reserved()
                budget = int(_SHARE_OF_FREE * free_bytes)
                _say(
                    f"using {format_size(budget)} of {tensor.device}, 90% of what is free "
                    "(--device-memory sets another budget)"
                )
            session._add_device(budget)
        return True

    def _show_progress(self) -> None:
        session = self._session
        while not (session._tracker.steps.has_trained or session._tracker.steps.count):
            time.sleep(_PROGRESS_PAUSE_SECONDS)
        layout = "ebbtide: recording the first step, {elapsed}{postfix}"
        with tqdm(bar_format=layout, delay=_PROGRESS_DELAY_SECONDS, leave=False) as line:
            while not session._tracker.steps.count:
                report = session._memory.report()
                sizes = map(format_size, (report.written_bytes, report.read_bytes))
                line.set_postfix_str("{} written, {} read".format(*sizes), refresh=False)
                line.update()
                time.sleep(_PROGRESS_PAUSE_SECONDS)

    def _finish(self) -> None:
        """The session stays open: closing it would read every tensor back, for nobody."""
        if os.getpid() != self._process:
            return
        report = self._session.report()
        is_first = os.environ.get("RANK", "0") == "0"
        if is_first or report.overshoot_cause:
            print(f"\n{report}", file=sys.stderr)
        if self._options.device_memory is not None and report.device is None:
            _say("--device-memory had no effect, since no model went to a GPU")
        if self._options.chunk_loss and not self._has_chunked:
            _say("--chunk-loss had no effect, since no language model of transformers was made")
        if self._options.picture and is_first:
            try:
                self._session.save_picture(self._options.picture)
            except (OSError, ValueError) as error:
                _say(f"no picture was saved: {error}")


def _target_of(convert: Any) -> object:
    """What `Module.to` or its kin would make of a tensor on the CPU."""
    try:
        with torch.no_grad():
            return convert(torch.empty(0, device="cpu"))
    except Exception:  # a function of the user's own, which needs the real tensors
        return None


def _say(text: str) -> None:
    print(f"ebbtide: {text}", file=sys.stderr)
