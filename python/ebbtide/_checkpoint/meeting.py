"""Keeps the ranks of one save or load in step, so that they succeed or fail together.

They talk through their group's key-value store. A collective would be paired with whatever an
absent rank calls next, and could not say who is missing.
"""

import json
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, cast

import torch.distributed as dist
from torch.distributed import ProcessGroup

from .._base import torch_private
from .._base.errors import BudgetError, Error, StorageError

# The first that fits is what the other ranks raise.
_KINDS: dict[str, type[Exception]] = {
    kind.__name__: kind for kind in (StorageError, BudgetError, ValueError, TypeError, Error)
}
_LONGEST_POLL_S = 0.05
_BEATS_PER_TIMEOUT = 10


class Meeting:
    """That of a process on its own."""

    rank = 0
    size = 1

    def gather(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result of `work`, which is a JSON value. If one rank raises, all do."""
        return [work()]


@contextmanager
def meet(
    action: str, group: ProcessGroup | None, *, collective: bool, timeout: timedelta
) -> Iterator[Meeting]:
    if not isinstance(timeout, timedelta):
        raise TypeError(f"timeout must be a datetime.timedelta, not {type(timeout).__name__}")
    if timeout <= timedelta(0):
        raise ValueError(f"timeout must be positive, not {timeout}")
    if group is not None and not (collective and isinstance(group, dist.ProcessGroup)):
        raise ValueError("process_group must be a group that holds this rank, with collective=True")
    if group is None and collective and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    if group is None or group.size() == 1:
        yield Meeting()
        return
    try:
        with _OfRanks(action, group, timeout.total_seconds()).held() as meeting:
            yield meeting
    except dist.DistError as error:
        raise Error(f"lost touch with the other ranks during the {action}: {error}") from error


class _OfRanks(Meeting):
    def __init__(self, action: str, group: ProcessGroup, timeout_s: float) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._action, self._timeout_s = action, timeout_s
        self._job_ranks = dist.get_process_group_ranks(group)
        store = torch_private.group_store(group)
        while True:  # past the meetings that the others held without this rank
            call = store.add(f"ebbtide/calls/{self.rank}", 1)
            self._store = cast(Any, dist).PrefixStore(f"ebbtide/{call}", store)
            if not self._store.check(["abandoned"]):
                break
        self._round = 0
        self._all_know_the_outcome = False

    @contextmanager
    def held(self) -> Iterator[Meeting]:
        ended = threading.Event()
        heart = threading.Thread(target=self._beat, args=[ended], name="ebbtide-checkpoint")
        heart.start()
        try:
            yield self
            self.gather(lambda: None)
            self._all_know_the_outcome = True
        except BaseException as error:
            if not self._all_know_the_outcome:
                with suppress(dist.DistError):
                    self._post(_describe(error))
            raise
        finally:
            ended.set()
            heart.join()
            with suppress(dist.DistError, Error):
                self._leave()

    def gather(self, work: Callable[[], Any]) -> list[Any]:
        try:
            result = work()
        except Exception as error:
            # Waiting first, so that nobody cleans up while another still writes.
            with suppress(Error, dist.DistError):
                self._exchange(_describe(error))
                self._all_know_the_outcome = True
            raise
        messages = self._exchange({"result": result})
        for rank, message in zip(self._job_ranks, messages, strict=True):
            if "error" in message:
                self._all_know_the_outcome = True
                text = f"rank {rank} could not {self._action}: {message['error']}"
                raise _KINDS[message["kind"]](text)
        return [message["result"] for message in messages]

    def _post(self, message: object) -> None:
        self._round += 1
        data: Any = zlib.compress(json.dumps(message).encode(), 1)
        self._store.set(f"{self._round}/{self.rank}", data)

    def _exchange(self, message: object) -> list[Any]:
        self._post(message)
        self._wait_for_all(str(self._round))
        keys = (f"{self._round}/{rank}" for rank in range(self.size))
        return [json.loads(zlib.decompress(self._store.get(key))) for key in keys]

    def _beat(self, ended: threading.Event) -> None:
        """A rank may write for longer than the timeout. Only silence counts against it."""
        with suppress(dist.DistError):
            while not ended.wait(self._timeout_s / _BEATS_PER_TIMEOUT):
                self._store.add(f"beats/{self.rank}", 1)

    def _wait_for_all(self, topic: str) -> None:
        for rank in range(self.size):
            beats, heard, pause_s = 0, time.monotonic(), 1e-4
            while not self._store.check([f"{topic}/{rank}"]):
                if (latest := self._store.add(f"beats/{rank}", 0)) != beats:
                    beats, heard = latest, time.monotonic()
                if time.monotonic() - heard > self._timeout_s:
                    self._store.set("abandoned", self._absence(rank))
                if self._store.check(["abandoned"]):
                    raise Error(self._store.get("abandoned").decode())
                time.sleep(pause_s := min(2 * pause_s, _LONGEST_POLL_S))

    def _absence(self, rank: int) -> str:
        who, how_long = f"rank {self._job_ranks[rank]}", f"{self._timeout_s:g} s"
        if self._round > 1:
            return f"{who} has been silent for {how_long} of the {self._action}: has it died?"
        return (
            f"{who} has not called ebbtide.{self._action} in {how_long}. Call it on every rank, "
            "or pass collective=False for a checkpoint of this process alone"
        )

    def _leave(self) -> None:
        """The store may live in the first rank's process, so that one leaves last."""
        self._store.set(f"left/{self.rank}", "")
        if self.rank == 0 and self._all_know_the_outcome:
            self._wait_for_all("left")
            for topic in ("left", "beats", *range(1, self._round + 1)):
                for rank in range(self.size):
                    self._store.delete_key(f"{topic}/{rank}")


def _describe(error: BaseException) -> dict[str, str]:
    for name, kind in _KINDS.items():
        if isinstance(error, kind):
            return {"kind": name, "error": str(error)}
    if isinstance(error, OSError):
        return {"kind": StorageError.__name__, "error": str(error)}
    return {"kind": Error.__name__, "error": repr(error)}
