"""The places where the stock Trainer sweeps over every tensor, done within the budget."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import extract_model_from_parallel
from torch import nn
from transformers.trainer import SCHEDULER_NAME

from .. import _checkpoint
from .._base.errors import Error
from .._base.ranks import is_dtensor
from .._optim.adamw import AdamW
from .._pager import recovery
from .._pager.policy import Policy
from .._session import Session
from . import _chunk_loss, _loading, _saving
from ._replacing import replaced

# A stock Trainer takes a folder with "optimizer" in its name for a sign of optimizer.pt. So it
# fails on our checkpoint, where it would otherwise resume with a fresh optimizer and not say so.
_OPTIMIZER_FOLDER = "ebbtide-optimizer"

_ADAMW_DEFAULTS = inspect.signature(AdamW).parameters

# Saving and loading have no public hooks. These are overridden, with their first arguments.
_PRIVATE_METHODS = {
    "_save": ["output_dir", "state_dict"],
    "_save_optimizer_and_scheduler": ["output_dir"],
    "_load_from_checkpoint": ["resume_from_checkpoint"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_best_model": [],
}


class Trainer(transformers.Trainer):
    """`transformers.Trainer` that also clips, saves and resumes within a session's budget.

    It takes the stock arguments, and makes `ebbtide.AdamW` where that would make PyTorch's. To
    extend another subclass, put this one first: `class Mine(Trainer, Seq2SeqTrainer)`.

    Args:
        session: The session to attach the model and the optimizer to.
        policy: For that `attach`.
        overlap: For the `ebbtide.AdamW` that it makes.
        in_backward: For that too. It needs `max_grad_norm=0`, and no gradient norm is logged.
        state_bits: For that too.
        chunk_loss: Give the model to `ebbtide.hf.chunk_loss`.
    """

    def __init__(
        self,
        *args: Any,
        session: Session | None = None,
        policy: Policy | None = None,
        overlap: bool = False,
        in_backward: bool = False,
        state_bits: int = 32,
        chunk_loss: bool = False,
        **kwargs: Any,
    ) -> None:
        _check_private_methods()
        if not isinstance(session, Session | None):
            raise TypeError(f"session must be an ebbtide.Session, not {type(session).__name__}")
        if policy is not None and session is None:
            raise ValueError("a policy needs a session: pass session= too")
        self._session, self._policy = session, policy
        self._chunks_loss = chunk_loss
        options = {"overlap": overlap, "in_backward": in_backward, "state_bits": state_bits}
        self._own_options = {k: v for k, v in options.items() if v != _ADAMW_DEFAULTS[k].default}
        super().__init__(*args, **kwargs)
        for name, value in self._own_options.items():
            if self._options_of_own_optimizer() is None:
                raise ValueError(
                    f"{name}={value} is for the AdamW that the Trainer makes from "
                    "optim='adamw_torch' or 'adamw_torch_fused'. With an ebbtide.AdamW of your "
                    "own, pass it there"
                )
        self._check_in_backward()
        self._chunk_loss_if_asked()
        self._attach(self._bare_model)
        self.add_callback(_Steps(self))

    @property
    def _bare_model(self) -> nn.Module:
        model: nn.Module = extract_model_from_parallel(self.model, keep_torch_compile=False)
        return model

    @property
    def _bare_optimizer(self) -> Any:
        optimizer = self.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        return optimizer

    def _attach(self, model: Any, optimizer: torch.optim.Optimizer | None = None) -> None:
        if self._session is not None:
            self._session.attach(model, optimizer, policy=self._policy)

    def _check_supported(self) -> None:
        """DeepSpeed and FSDP may also be switched on by `accelerate launch`."""
        if self.is_deepspeed_enabled:
            cause = "deepspeed: it places tensors by itself. ebbtide.from_deepspeed reads its file"
        elif self.is_fsdp_enabled:
            cause = "fsdp: the Trainer gathers its shards whole. Use fully_shard in your own loop"
        elif self.args.save_on_each_node:
            cause = "save_on_each_node: the ranks write one checkpoint, in a folder that they share"
        else:
            return
        raise ValueError(f"ebbtide.hf.Trainer does not take {cause}")

    @property
    def _updates_in_backward(self) -> bool:
        optimizer = self._bare_optimizer
        if optimizer is None:
            return "in_backward" in self._own_options
        return isinstance(optimizer, AdamW) and optimizer._in_backward

    def _check_in_backward(self) -> None:
        """The optimizer would refuse these too, but only after a first update."""
        args = self.args
        conflicts = {
            "max_grad_norm=0": (args.max_grad_norm or 0) > 0,
            "gradient_accumulation_steps=1": args.gradient_accumulation_steps > 1,
            "fp16=False": args.fp16,
        }
        if self._updates_in_backward and (needed := list(filter(conflicts.get, conflicts))):
            raise ValueError(
                f"in_backward=True keeps no gradients, so it needs {', '.join(needed)}"
            )

    def _chunk_loss_if_asked(self) -> None:
        if not self._chunks_loss:
            return
        if self.label_smoother is not None or self.compute_loss_func is not None:
            raise ValueError(
                "chunk_loss=True keeps no logits, which label_smoothing_factor and "
                "compute_loss_func need"
            )
        _chunk_loss.chunk_loss(self._bare_model)

    # The step

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        # A subclass's own loss may look at the logits in evaluation alone.
        has_stock_loss = type(self).compute_loss is transformers.Trainer.compute_loss
        chunks = self._chunks_loss and prediction_loss_only and has_stock_loss
        with _chunk_loss.evaluating_in_chunks(model) if chunks else nullcontext():
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self._check_supported()
        accelerator: Any = self.accelerator
        accelerator.clip_grad_norm_ = functools.partial(self._clip, accelerator.clip_grad_norm_)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        options = self._options_of_own_optimizer()
        if options is None:
            return super().create_optimizer(*args, **kwargs)
        # Only for now: a hyperparameter search changes the options from trial to trial.
        self.optimizer_cls_and_kwargs = (AdamW, options | self._own_options)
        try:
            return super().create_optimizer(*args, **kwargs)
        finally:
            self.optimizer_cls_and_kwargs = None

    def _options_of_own_optimizer(self) -> dict[str, Any] | None:
        if self.optimizer is not None or self.optimizer_cls_and_kwargs is not None:
            return None
        if not self.args.optim.startswith("adamw_torch"):
            return None  # asking for another may import its package, or change the model
        kind, options = self.get_optimizer_cls_and_kwargs(self.args)
        return options if kind is torch.optim.AdamW else None

    def _clip(
        self,
        stock: Callable[..., torch.Tensor],
        parameters: Iterable[torch.Tensor],
        max_norm: float,
        norm_type: float = 2,
    ) -> torch.Tensor | None:
        """The Trainer also gets the norm that it logs from here, with a `max_norm` of infinity."""
        if self._updates_in_backward and max_norm == math.inf:
            return None
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        optimizer = self._bare_optimizer
        if isinstance(optimizer, AdamW) and norm_type == 2:
            trained = (tensor for group in optimizer.param_groups for tensor in group["params"])
            if _with_gradients(trained) == _with_gradients(parameters):
                self.accelerator.unscale_gradients()
                return optimizer.clip_grad_norm_(max_norm)
        return stock(parameters, max_norm, norm_type)

    # Checkpoints. A subclass's methods run, and ours take the place of the stock ones below them.

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        model = self._bare_model
        streams = self.args.should_save and _saves_its_state_dict(model)
        folder = Path(output_dir or self.args.output_dir or "")
        with _saving.streaming(folder, model) if streams else nullcontext():
            super()._save(output_dir, state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with replaced(transformers.Trainer, "_save_optimizer_and_scheduler", self._save_state):
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_state(self, stock: object, trainer: object, output_dir: str) -> None:
        _checkpoint.save(Path(output_dir, _OPTIMIZER_FOLDER), nn.Module(), self._bare_optimizer)
        if self.args.should_save and self.lr_scheduler is not None:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        self._attach(self._bare_model)  # model_init has just made another
        self._load_weights(
            resume_from_checkpoint,
            lambda: super(Trainer, self)._load_from_checkpoint(
                resume_from_checkpoint, *args, **kwargs
            ),
        )

    def _load_best_model(self) -> None:
        folder = self.state.best_model_checkpoint or ""
        self._load_weights(folder, lambda: super(Trainer, self)._load_best_model())

    def _load_weights(self, folder: str, load_as_inherited: Callable[[], None]) -> None:
        seals = _loading.verified_seals(Path(folder))
        if seals.version == 1:  # whatever the subclass saved, this file has the whole model
            _loading.load_version_1(Path(folder), seals.files[0], self._bare_model)
            return
        recovery.finish_or_abandon_updates()
        with (
            replaced(transformers.Trainer, "_load_from_checkpoint", _resume_in_place),
            replaced(transformers.Trainer, "_load_best_model", _load_best_in_place),
        ):
            load_as_inherited()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with replaced(transformers.Trainer, "_load_optimizer_and_scheduler", self._load_state):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_state(
        self, stock: Callable[..., None], trainer: object, checkpoint: str | None
    ) -> None:
        if checkpoint is None or not Path(checkpoint, _OPTIMIZER_FOLDER).exists():
            stock(trainer, checkpoint)
            return
        _checkpoint.load(Path(checkpoint, _OPTIMIZER_FOLDER), nn.Module(), self._bare_optimizer)
        if self.lr_scheduler is not None:
            state = torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True)
            self.lr_scheduler.load_state_dict(state)


class _Steps(transformers.TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        """By now the optimizer exists, and DDP has wrapped the model."""
        self._trainer._check_in_backward()
        self._trainer._chunk_loss_if_asked()  # model_init has made another model
        self._trainer._attach(self._trainer.model_wrapped, self._trainer._bare_optimizer)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if isinstance(optimizer := self._trainer._bare_optimizer, AdamW):
            optimizer.wait()


def _check_private_methods() -> None:
    for name, expected in _PRIVATE_METHODS.items():
        method = getattr(transformers.Trainer, name, None)
        found = list(inspect.signature(method).parameters)[1:] if callable(method) else None
        if found is None or found[: len(expected)] != expected:
            raise Error(
                f"ebbtide.hf.Trainer does not fit transformers {transformers.__version__}, whose "
                f"Trainer has no {name}({', '.join(expected)}). Upgrade Ebbtide, or pass "
                "ebbtide.AdamW to the stock Trainer"
            )


def _resume_in_place(
    stock: Callable[..., None],
    trainer: transformers.Trainer,
    resume_from_checkpoint: str,
    model: nn.Module | None = None,
) -> None:
    if not _load_in_place(resume_from_checkpoint, trainer.model if model is None else model):
        stock(trainer, resume_from_checkpoint, model)


def _load_best_in_place(stock: Callable[..., None], trainer: transformers.Trainer) -> None:
    if not _load_in_place(trainer.state.best_model_checkpoint or "", trainer.model):
        stock(trainer)


def _load_in_place(folder: str, model: Any) -> bool:
    bare = extract_model_from_parallel(model, keep_torch_compile=False)
    return _saves_its_state_dict(bare) and _loading.load(Path(folder), bare)


def _with_gradients(parameters: Iterable[torch.Tensor]) -> set[int]:
    return {id(parameter) for parameter in parameters if parameter.grad is not None}


def _has_adapter(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def _saves_its_state_dict(model: nn.Module) -> bool:
    """An adapter and a quantized model have formats of their own, and shards must be gathered."""
    if any(map(is_dtensor, model.parameters())):
        return False
    return not _has_adapter(model) and getattr(model, "hf_quantizer", None) is None
