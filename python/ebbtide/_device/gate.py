"""Fetches a paged tensor for whatever PyTorch function it is given to.

Unless it is held, such a tensor's class is a subclass with `__torch_function__`, and so is that of
its views. That costs nothing where weights are used by their own module, works on every thread, and
behaves the same whether or not the bytes happen to be on the device. What goes around Python, as
`torch.tensor(weight)` and TorchScript do, meets `__torch_dispatch__`. What goes around both is
wrapped: see `_prepare_pytorch`.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .._base import torch_private
from .._base.dispatch_keys import class_of, set_class
from .._base.patches import replace_for_good, wrapped
from .._base.tensors import dense_strides, flat, is_dense, plain_type, tensors_in
from .._pager import paging
from . import direct, functions, sliced
from .blocks import ACTIVATION, Block, Loan, Scheduler, block_of


@torch_private.disable_dynamo
def _enter(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    with torch_private.no_subclass_function():
        name = functions.name_of(func)
        if not functions.needs_elements(name, args):
            return _call_without_elements(func, name, args, kwargs)
    return _call_with_elements(func, name, args, kwargs)


@torch_private.disable_dynamo
def _dispatch(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if functions.operator_needs_elements(func):
        return _call_with_elements(func, torch_private.operator_name(func), args, kwargs)
    with torch_private.no_torch_function(), torch_private.no_torch_dispatch():
        return _gate_views(func(*args, **kwargs))


class PagedTensor(torch.Tensor):
    _ebbtide_stands_for = torch.Tensor
    __torch_function__: Any = classmethod(_enter)
    __torch_dispatch__: Any = classmethod(_dispatch)


class _ParameterInSession(nn.Parameter):
    _ebbtide_stands_for = nn.Parameter

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copy = super().__deepcopy__(memo)  # type: ignore[no-untyped-call]
        set_class(copy, nn.Parameter)
        return copy


class PagedParameter(_ParameterInSession):
    __torch_function__: Any = classmethod(_enter)
    __torch_dispatch__: Any = classmethod(_dispatch)


class HeldParameter(_ParameterInSession):
    """Held for reading. A write through `.data` would go unnoticed, and be lost."""

    @property
    def data(self) -> Any:
        if block := block_of(self):
            block.may_have_changed = True
        return torch_private.DATA.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        _set_data(self, value)


_GATED: dict[type, Any] = {torch.Tensor: PagedTensor, nn.Parameter: PagedParameter}


def can_gate(tensor: torch.Tensor) -> bool:
    return plain_type(tensor) in _GATED


def is_gated(tensor: torch.Tensor) -> bool:
    return class_of(tensor) in (PagedTensor, PagedParameter)


def gate(tensor: torch.Tensor, block: Block) -> None:
    _prepare_pytorch()
    block.follow(tensor)
    set_class(tensor, _GATED[plain_type(tensor)])


def _gate_or_release(tensor: torch.Tensor, earlier: Block | None = None) -> None:
    """By the storage that it is on now."""
    block = block_of(tensor)
    if earlier is not None and earlier is not block:
        earlier.unfollow(tensor)
    if block and block.role != ACTIVATION and not block.is_fixed and can_gate(tensor):
        gate(tensor, block)
    elif plain_type(tensor) is not class_of(tensor):
        set_class(tensor, plain_type(tensor))


class Hold:
    """Keeps paged tensors on the device, as ordinary ones, for as long as it lives."""

    _loan: Loan | None = None

    def __init__(
        self, scheduler: Scheduler, tensors: Sequence[torch.Tensor], *, key: int, write: bool
    ) -> None:
        found = [(tensor, block_of(tensor)) for tensor in tensors]
        ours = [(t, b) for t, b in found if b and b.scheduler is scheduler and not b.is_sliced]
        self._scheduler = scheduler
        self._opened: list[tuple[torch.Tensor, Block]] = []
        self._loan = scheduler.acquire(list(dict.fromkeys(b for _, b in ours)), key, write)
        for tensor, block in ours:
            if is_gated(tensor):
                self._opened.append((tensor, block))
                watched = class_of(tensor) is PagedParameter and not write
                set_class(tensor, HeldParameter if watched else plain_type(tensor))
            if not write:
                self._loan.watch(tensor, block)

    def end_now(self) -> None:
        """The caller has seen to the views that were taken meanwhile."""
        if loan := self._close():
            loan.end()

    def __del__(self) -> None:
        if loan := self._close():
            self._scheduler.end_later(loan)

    def _close(self) -> Loan | None:
        loan, self._loan = self._loan, None
        if loan is None or not loan.blocks:
            return None
        for tensor, block in self._opened:
            _gate_or_release(tensor, block)
        return loan


def _call_with_elements(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with torch_private.no_subclass_function():
        parts = functions.one_by_one(name, args)
    if parts is not None:
        results = [result for part in parts for result in func(*part, **kwargs) or ()]
        return None if not results else tuple(results)
    if name == "__reduce_ex__":
        return copy_on_host(args[0]).__reduce_ex__(*args[1:])
    tensors = list(filter(is_gated, tensors_in([*args, *kwargs.values()])))
    if paging.pager:
        paging.pager.backward.notice()
        with torch_private.no_subclass_function():
            paging.pager.pending.finish_for(tensors)
    if (result := direct.call(name, args, kwargs)) is not None:
        return result
    lasting, write = functions.outlasts_the_call(func, name), functions.may_write(name, kwargs)
    with _fetched(tensors, lasting=lasting, write=write):
        result = func(*args, **kwargs)
        _gate_views(result)
        if name in functions.EXPORTING and (block := block_of(args[0])):
            block.last_hold = block.scheduler.acquire([block], block.key + 3, True).handle
    return result


def _call_without_elements(
    func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    earlier = block_of(args[0]) if name == "__set__" else None
    result = func(*args, **kwargs)
    if name == "__set__":  # perhaps of `.data`
        _gate_or_release(args[0], earlier)
    return _gate_views(result)


def _gate_views(result: Any) -> Any:
    for tensor in tensors_in([result]):
        block = block_of(tensor) if type(tensor) in _GATED else None
        if block and not block.is_followed_by(tensor):
            _gate_or_release(tensor)
    return result


@contextlib.contextmanager
def _fetched(tensors: list[torch.Tensor], *, lasting: bool, write: bool) -> Iterator[None]:
    """Inside, the tensors are ordinary ones, so that a function can be called on them again."""
    blocks = [block for block in dict.fromkeys(map(block_of, tensors)) if block]
    whole = [block for block in blocks if not block.is_sliced]
    holds: list[Hold] = []
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(holds.clear)  # even while a traceback keeps this frame alive
        for scheduler in {block.scheduler for block in whole}:
            own = [block for block in whole if block.scheduler is scheduler]
            holds.append(Hold(scheduler, tensors, key=own[0].key + 2, write=True))
            if lasting:
                scheduler.pin(own)
        for block in blocks:
            if block.is_sliced and not lasting:  # it has no address to give
                afterwards.enter_context(sliced.assembled(block, write=write))
                for tensor in block.contents.followers():
                    set_class(tensor, plain_type(tensor))
                    afterwards.callback(gate, tensor, block)
        if not tensors or any(map(is_gated, tensors)):
            afterwards.enter_context(torch_private.no_subclass_function())
        if any(map(is_gated, tensors)):
            afterwards.enter_context(torch_private.no_torch_dispatch())
        if paging.pager:
            afterwards.enter_context(paging.pager.saving())
        yield


def copy_on_host(tensor: torch.Tensor) -> torch.Tensor:
    """For `torch.save`, which keeps all that it writes until the end. The copy is paged too."""
    copy = paging.blank(tensor.shape, tensor.dtype, strides=dense_strides(tensor))
    source = tensor.detach()
    if is_dense(source):
        for pair in zip(paging.slices(flat(copy)), paging.slices(flat(source)), strict=True):
            with paging.resident(pair[0], write=True):
                pair[0].copy_(pair[1])
    else:
        copy.copy_(source)
    return copy.requires_grad_(tensor.requires_grad)


# Calls that give a tensor's memory to another tensor, and ask neither its class nor the dispatcher


def _is_paged(value: object) -> bool:
    """Gated, held for reading, or guarded."""
    has_our_class = hasattr(type(value), "_ebbtide_stands_for")
    return has_our_class and isinstance(value, torch.Tensor) and block_of(value) is not None


def _alias(func: Any, source: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An alias that cannot be gated keeps the bytes on the device for as long as it lives."""
    if paging.pager:
        paging.pager.pending.finish_for([source])
    return _call_with_elements(func, "alias", args, kwargs)


@torch_private.disable_dynamo
def _set_data(tensor: torch.Tensor, source: torch.Tensor) -> None:
    if not _is_paged(source):
        torch_private.DATA.__set__(tensor, source)
    elif is_gated(source) and can_gate(tensor):
        earlier = block_of(tensor)
        torch_private.DATA.__set__(tensor, source)
        _gate_or_release(tensor, earlier)
    else:
        _alias(torch_private.DATA.__set__, source, (tensor, source), {})


class _Data:
    """`Tensor.data`. The class still gives PyTorch's own, by which subclasses know the call."""

    def __get__(self, tensor: torch.Tensor | None, kind: type | None = None) -> Any:
        return torch_private.DATA.__get__(tensor, kind)

    def __set__(self, tensor: torch.Tensor, source: torch.Tensor) -> None:
        _set_data(tensor, source)


def _aliasing(stock: Any, *args: Any, **kwargs: Any) -> Any:
    source = next(filter(_is_paged, [*args, *kwargs.values()]), None)
    return stock(*args, **kwargs) if source is None else _alias(stock, source, args, kwargs)


def _new_parameter(stock: Any, cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
    if _is_paged(data):  # which PyTorch would take for a tensor of a custom class
        return _aliasing(torch_private.make_subclass, cls, data, requires_grad)
    return stock(cls, data, requires_grad)


def _swap_tensors(stock: Any, t1: torch.Tensor, t2: torch.Tensor) -> Any:
    """PyTorch refuses a tensor with a weak reference, and a block has one to each follower."""
    found = [(t, b) for t in (t1, t2) if (b := block_of(t)) and b.is_followed_by(t)]
    if not found:
        return stock(t1, t2)
    with torch_private.no_subclass_function():
        if paging.pager:
            paging.pager.pending.finish_for([t1, t2])
        for tensor, block in found:
            block.unfollow(tensor)
        try:
            return stock(t1, t2)
        finally:
            _gate_or_release(t1)
            _gate_or_release(t2)


@functools.cache
def _prepare_pytorch() -> None:
    """For good: paged tensors outlive sessions."""
    # Or PyTorch would choose other kernels for them, which round otherwise.
    torch_private.optimizer_types.extend(_GATED.values())
    torch_private.clipping_types.append(PagedTensor)
    for accessor in (_Data.__get__, _Data.__set__):
        torch_private.never_compile(accessor)
    torch.Tensor.data = _Data()  # type: ignore[assignment]
    for owner, name, replacement in (
        (torch.Tensor, "as_subclass", _aliasing),
        (*torch_private.MAKE_SUBCLASS, _aliasing),
        (nn.Parameter, "__new__", _new_parameter),
    ):
        function = torch_private.disable_dynamo(wrapped(getattr(owner, name), replacement))
        setattr(owner, name, function if name == "as_subclass" else staticmethod(function))
    replace_for_good(torch.utils, "swap_tensors", _swap_tensors)
